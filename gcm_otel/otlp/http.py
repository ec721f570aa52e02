"""Posting to an OTLP/HTTP server, and saying plainly what went wrong."""

import gzip
import os
import socket
import ssl
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC
from email.utils import parsedate_to_datetime
from urllib.parse import urlsplit

import aiohttp
import msgspec
from google.protobuf.message import DecodeError
from google.rpc.status_pb2 import Status

from gcm_otel.config.tls import ClientTls
from gcm_otel.errors import RetryLater
from gcm_otel.otlp.common import MAX_RESPONSE, USER_AGENT, quote, secrets_in

PROTOBUF = "application/x-protobuf"
RETRYABLE = frozenset({429, 502, 503, 504})
"""The only statuses after which OTLP allows the same data to be sent again."""


@dataclass(frozen=True, slots=True)
class Response:
    url: str
    """Without credentials."""
    status: int
    reason: str
    content_type: str
    body: bytes
    """Cut off at `MAX_RESPONSE`."""
    retry_after: float | None = None
    secrets: tuple[str, ...] = field(default=(), repr=False)

    @property
    def ok(self) -> bool:
        return 200 <= self.status < 300

    def complaint(self) -> str:
        """One line with the URL, the status and the server's own words."""
        line = f"{self.url} answered {self.status} {quote(self.reason, self.secrets)}".rstrip()
        if 300 <= self.status < 400:
            return f"{line}: redirects are not followed, so name the final address"
        message = quote(self._message(), self.secrets)
        return f"{line}: {message}" if message else line

    def _message(self) -> str:
        try:
            if self.content_type == PROTOBUF:
                return str(Status.FromString(self.body).message)
            if self.content_type.endswith("json"):
                fields = msgspec.json.decode(self.body, type=dict)
                for key in ("message", "error", "detail"):
                    if fields.get(key):
                        return str(fields[key])
        except (DecodeError, ValueError, RecursionError):
            pass  # Proxies and some backends send text under any content type.
        return self.body[:65536].decode(errors="replace")


class HttpClient:
    """Raises `SettingError` at once for TLS files that cannot be used."""

    def __init__(self, headers: Mapping[str, str], tls: ClientTls | None, compress: bool) -> None:
        self._headers = {"user-agent": USER_AGENT} | {k.lower(): str(v) for k, v in headers.items()}
        self._secrets = secrets_in(headers)
        self._tls = tls.context() if tls else None
        self._compress = compress
        self._session: aiohttp.ClientSession | None = None

    async def post(self, url: str, body: bytes, content_type: str = PROTOBUF) -> Response:
        """One attempt, with no deadline of its own. Raises `RetryLater` if no answer came."""
        headers = {**self._headers, "content-type": content_type}
        if self._compress:
            body = gzip.compress(body, compresslevel=1, mtime=0)
            headers["content-encoding"] = "gzip"
        if self._session is None:
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(ssl=self._tls or True),
                timeout=aiohttp.ClientTimeout(total=None),
                cookie_jar=aiohttp.DummyCookieJar(),
            )
        try:
            async with self._session.post(
                url, data=body, headers=headers, allow_redirects=False
            ) as reply:
                return Response(
                    public_url(url),
                    reply.status,
                    reply.reason or "",
                    reply.content_type,
                    await _read_capped(reply.content),
                    _retry_after(reply.headers.get("Retry-After", "")),
                    self._secrets,
                )
        except (aiohttp.ClientError, OSError) as error:
            cause = quote(_cause(error), self._secrets)
            raise RetryLater(f"cannot reach {public_url(url)}: {cause}") from None

    async def close(self) -> None:
        session, self._session = self._session, None
        if session is not None:
            await session.close()


def public_url(url: str) -> str:
    """The URL without its user, password and query, where credentials live."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


async def _read_capped(content: aiohttp.StreamReader) -> bytes:
    body = bytearray()
    while len(body) < MAX_RESPONSE and (chunk := await content.read(MAX_RESPONSE - len(body))):
        body += chunk
    return bytes(body)


def _retry_after(header: str) -> float | None:
    header = header.strip()
    if header.isascii() and header.isdigit():
        return float(header)
    try:
        when = parsedate_to_datetime(header)
    except (ValueError, OverflowError):
        return None
    return max(0.0, when.replace(tzinfo=when.tzinfo or UTC).timestamp() - time.time())


def _cause(error: BaseException) -> str:
    # aiohttp's own messages can hold the whole URL and the request's headers.
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        reason = getattr(error.certificate_error, "verify_message", "") or "not verified"
        return f"its certificate is not trusted ({reason.rstrip('.')}): check tls.ca_file"
    if isinstance(error, aiohttp.ClientConnectorError):
        error = error.os_error
    tls_error = error if isinstance(error, ssl.SSLError) else error.__cause__
    if isinstance(tls_error, ssl.SSLError):
        return f"TLS failed: {(tls_error.reason or 'no reason given').replace('_', ' ').lower()}"
    if isinstance(error, socket.gaierror):
        return f"the name does not resolve ({error.strerror})"
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno).lower()
    if isinstance(error, aiohttp.ClientResponseError):
        return "the answer is not HTTP/1.1 (is this a gRPC or TLS port?)"
    if isinstance(error, aiohttp.ClientPayloadError):
        return "the answer was cut short"
    if isinstance(error, aiohttp.InvalidURL):
        return "the URL is not valid"
    if isinstance(error, aiohttp.ClientConnectionError | ConnectionError):
        return "the server closed the connection"
    return type(error).__name__
