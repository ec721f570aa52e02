"""Follows the audit as it grows."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Collection, Mapping
from functools import partial

from gcm_otel.actuator.model import AuditEvent
from gcm_otel.actuator.store import Database, Ledger

PAGE = 200
POLL_SECONDS = 1.0
"""How soon entries that another replica wrote are noticed."""


async def follow(
    database: Database, after: int, where: Mapping[str, Collection[str]]
) -> AsyncIterator[list[AuditEvent]]:
    """Pages of entries, in order and without end; an empty one after each quiet spell.

    The next page is read only when it is asked for, so a slow reader costs no memory.
    """
    while True:
        appended = database.appended
        page = await database.read(partial(Ledger.events, where=where, after=after, limit=PAGE))
        yield page
        if page:
            after = page[-1].sequence
        if len(page) < PAGE:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(POLL_SECONDS):
                    await appended.wait()
