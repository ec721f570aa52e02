"""Posts the audit's CloudEvents to subscribers, signed as Standard Webhooks says."""

import base64
import hmac
import os
import ssl
import time
from collections.abc import Sequence

import aiohttp
import msgspec

from gcm_otel.actuator.model import AuditEvent
from gcm_otel.actuator.outlets import WebhookConfig, signing_key
from gcm_otel.actuator.relay import Relay
from gcm_otel.actuator.site import Site
from gcm_otel.actuator.views import CLOUD_EVENT_TYPE, cloud_event
from gcm_otel.config import SettingError
from gcm_otel.config.secrets import read_secret
from gcm_otel.errors import InputError, RetryLater
from gcm_otel.otlp.common import USER_AGENT
from gcm_otel.otlp.http import public_url


def signed_headers(key: bytes, message_id: str, body: bytes) -> dict[str, str]:
    now = str(int(time.time()))
    digest = hmac.digest(key, f"{message_id}.{now}.".encode() + body, "sha256")
    return {
        "webhook-id": message_id,
        "webhook-timestamp": now,
        "webhook-signature": f"v1,{base64.b64encode(digest).decode()}",
    }


class Webhook:
    def __init__(self, site: Site, name: str, config: WebhookConfig) -> None:
        self.name, self._config = name, config
        try:
            self._key = signing_key(read_secret(config.secret, config.secret_file))
            tls = config.tls.context() if config.tls else None
        except SettingError as error:
            raise InputError(f"webhooks.{name}.{'.'.join(map(str, error.path))}: {error}") from None
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=tls or True),
            timeout=aiohttp.ClientTimeout(total=config.timeout),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"User-Agent": USER_AGENT} | {k: str(v) for k, v in config.headers.items()},
        )
        self.relay = Relay(
            site, "webhook", name, self._post, types=config.types, clusters=config.clusters, batch=1
        )

    async def close(self) -> None:
        await self._session.close()

    async def _post(self, events: Sequence[AuditEvent]) -> None:
        (event,), url = events, public_url(self._config.url)
        body = msgspec.json.encode(cloud_event(event))
        # With the time in it, the id stays unique when a new database counts from 1 again.
        headers = signed_headers(self._key, f"evt_{event.sequence}_{int(event.at * 1000)}", body)
        headers["Content-Type"] = CLOUD_EVENT_TYPE
        try:
            async with self._session.post(
                str(self._config.url), data=body, headers=headers, allow_redirects=False
            ) as reply:
                status, wait = reply.status, reply.headers.get("Retry-After", "")
        except TimeoutError:
            raise RetryLater(f"{url} did not answer within {self._config.timeout}") from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise RetryLater(f"cannot reach {url}: {_cause(error)}") from None
        if not 200 <= status < 300:
            raise RetryLater(f"{url} answered {status}", float(wait) if wait.isdecimal() else None)


def _cause(error: Exception) -> str:
    """Not aiohttp's own message, which can hold the URL's query and the request's headers."""
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return "its certificate is not trusted: check tls.ca_file"
    if isinstance(error, aiohttp.ClientConnectorError):
        error = error.os_error
    if isinstance(error, OSError) and error.errno:
        from_system = error.errno > 0 and not isinstance(error, ssl.SSLError)
        return os.strerror(error.errno) if from_system else str(error.strerror)
    return type(error).__name__
