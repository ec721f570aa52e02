"""Questions about reservations and jobs that only a bisect session asks."""

import asyncio
import os
import pwd
import re
import secrets
import time
from collections.abc import Awaitable, Callable, Sequence

from gcm_otel.errors import ComponentError
from gcm_otel.schedulers.hostlist import expand
from gcm_otel.schedulers.slurm import SlurmClient, textual

ON_NODES = frozenset(
    {"running", "suspended", "completing", "configuring", "stopped", "signaling", "resizing"}
)
"""The states of a job that holds its nodes."""


def our_user() -> str:
    return pwd.getpwuid(os.geteuid()).pw_name


async def squeue(client: SlurmClient, columns: Sequence[str], *filters: str) -> list[textual.Row]:
    """Includes the jobs that have just ended."""
    end = f"|{secrets.token_hex(4)}|"
    layout = "--Format=" + ",".join(f"{column}:{end}" for column in columns)
    try:
        text = await client.run("squeue", "--all", "--states=all", "--noheader", layout, *filters)
        return list(textual.rows(text, columns, end))
    except ValueError as error:
        raise ComponentError(f"cannot read what squeue printed: {error}") from None
    except ComponentError as error:
        if "Invalid job id" in str(error):
            return []
        raise


async def reservations(client: SlurmClient, within: float = 0) -> dict[str, list[str]]:
    """The nodes of each reservation that is in force now, or will be `within` these seconds."""
    text = await client.run("scontrol", "--oneliner", "show", "reservation")
    record = r"^ReservationName=(.*?) StartTime=(\d+) EndTime=(\d+) .*?\bNodes=(\S*)"
    found = re.findall(record, text, re.MULTILINE)
    if len(found) != len(re.findall("^ReservationName=", text, re.MULTILINE)):
        raise ComponentError(f"cannot read the reservations that scontrol printed: {text[:120]!r}")
    now = time.time()
    return {
        name: [] if nodes == "(null)" else expand(nodes)
        for name, start, end, nodes in found
        if int(start) <= now + within and now < int(end)
    }


async def comes_true(condition: Callable[[], Awaitable[bool]], seconds: float) -> bool:
    deadline, pause = time.monotonic() + seconds, 0.1
    while not await condition():
        if time.monotonic() > deadline:
            return False
        await asyncio.sleep(pause)
        pause = min(pause * 1.5, 3)
    return True
