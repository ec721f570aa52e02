"""Reads the first of NPD's pages that is being served."""

from collections.abc import Sequence

from gcm_otel.errors import ComponentError, SourceAbsent
from gcm_otel.otlp.http import HttpClient, NotListening, Response, public_url
from gcm_otel.text import printable

from .parse import Page, parse

_MAX_BODY = 1 << 20


async def fetch(endpoints: Sequence[str]) -> Page:
    """A page that is served and wrong is an error: another page must not cover that up."""
    async with HttpClient() as client:
        for url in endpoints:
            try:
                response = await client.get(url, _MAX_BODY + 1)
            except NotListening:
                continue
            if response.status != 404:
                return _page(response)
    raise SourceAbsent(f"NPD does not answer at {' or '.join(map(public_url, endpoints))}")


def _page(response: Response) -> Page:
    if response.status != 200:
        raise ComponentError(response.complaint())
    if len(response.body) > _MAX_BODY:
        raise ComponentError(f"{response.url} sent over 1 MiB, which is not NPD's page")
    try:
        return parse(response.body)
    except ValueError as error:
        raise ComponentError(printable(f"{response.url} {error}")) from None
