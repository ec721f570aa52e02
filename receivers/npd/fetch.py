"""Reads the first of NPD's pages that is being served."""

from collections.abc import Sequence

import aiohttp

from gcm_otel.errors import ComponentError, SourceAbsent
from gcm_otel.otlp.http import public_url
from gcm_otel.text import printable

from .parse import Page, parse

_MAX_BODY = 1 << 20


async def fetch(endpoints: Sequence[str]) -> Page:
    """A page that is served and wrong is an error: another page must not cover that up."""
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=None)) as session:
        for url in endpoints:
            try:
                if (body := await _get(session, url)) is not None:
                    return parse(body)
            except aiohttp.ClientError as error:
                # aiohttp's own messages can hold the URL's password.
                cause = type(error).__name__
                raise ComponentError(f"cannot read {public_url(url)} ({cause})") from None
            except ValueError as error:
                raise ComponentError(printable(f"{public_url(url)} {error}")) from None
    raise SourceAbsent(f"NPD does not answer at {' or '.join(map(public_url, endpoints))}")


async def _get(session: aiohttp.ClientSession, url: str) -> bytes | None:
    try:
        reply = await session.get(url, allow_redirects=False)
    except aiohttp.ClientConnectorError as error:
        if isinstance(error, aiohttp.ClientSSLError):
            raise
        return None
    async with reply:
        if reply.status == 404:
            return None
        if reply.status != 200:
            raise ValueError(f"answered {reply.status} {reply.reason}")
        body = bytearray()
        async for chunk in reply.content.iter_any():
            body += chunk
            if len(body) > _MAX_BODY:
                raise ValueError("sent over 1 MiB, which is not NPD's page")
        return bytes(body)
