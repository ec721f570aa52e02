"""Starts and stops an actuator."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from pathlib import Path

from gcm_otel.actuator import policies
from gcm_otel.actuator.access import Keyring, generate_tokens
from gcm_otel.actuator.api.app import application
from gcm_otel.actuator.bisections.runner import Bisector
from gcm_otel.actuator.config import ActuatorConfig
from gcm_otel.actuator.engine import IDLE_SURVEY_SECONDS, Engine
from gcm_otel.actuator.kubernetes_bridge import bridges
from gcm_otel.actuator.outlets import TelemetryConfig
from gcm_otel.actuator.retention import keep_pruned
from gcm_otel.actuator.site import Site
from gcm_otel.actuator.store import Database
from gcm_otel.actuator.telemetry import wanted_signals
from gcm_otel.actuator.webhooks import Webhook
from gcm_otel.config import SettingError
from gcm_otel.errors import InputError, explain
from gcm_otel.serving import CannotListen, serving

log = logging.getLogger(__name__)

STOP_GRACE = 5.0
"""How long running steps get to finish, so that a restart seldom leaves a result unknown."""

Duty = Callable[[], Awaitable[None]]


@contextlib.asynccontextmanager
async def running(config: ActuatorConfig, state_dir: Path) -> AsyncIterator[tuple[Site, str]]:
    """An actuator and its URL, for the length of the block."""
    try:
        keyring = Keyring(config.tokens or generate_tokens(state_dir / "tokens"))
    except OSError as error:
        raise InputError(f"cannot write generated tokens: {explain(error)}") from None
    try:
        tls = config.tls.context() if config.tls else None
    except SettingError as error:
        raise InputError(f"{'.'.join(map(str, error.path))}: {error}") from None
    if tls is None and not config.listen.is_loopback:
        log.warning("tokens cross the network in the clear: set tls, or put a TLS proxy in front")
    async with contextlib.AsyncExitStack() as stack:
        database = Database(config.database or f"sqlite:///{state_dir / 'actuator.db'}")
        stack.push_async_callback(database.close)
        site = Site(config, database, keyring)
        stack.push_async_callback(site.close)
        outlets = await _open_outlets(site, stack)
        for cluster in site.clusters.values():
            await database.write(partial(policies.adopt_file, cluster=cluster))
        # Bodies are inflated by us, under a limit.
        options = {"auto_decompress": False, "shutdown_timeout": 5}
        try:
            api = serving(application(site), config.listen, tls, **options)
            url = await stack.enter_async_context(api)
        except CannotListen as error:
            raise InputError(str(error)) from None
        log.info("the actuator is listening on %s", url)
        await stack.enter_async_context(_duties(site, [*outlets, Bisector(site, state_dir).run]))
        yield site, url


async def _open_outlets(site: Site, stack: contextlib.AsyncExitStack) -> list[Duty]:
    """Webhooks and telemetry. They enrol before the API opens, so that they miss nothing."""
    webhooks = {}
    for name, settings in site.config.webhooks.items():
        webhook = Webhook(site, name, settings)
        stack.push_async_callback(webhook.close)
        webhooks[name] = webhook.relay
    relays = list(webhooks.values())
    duties: list[Duty] = []
    if signals := wanted_signals(site.config.telemetry):
        from gcm_otel.actuator.telemetry.export import Telemetry

        telemetry = Telemetry(site, site.config.telemetry or TelemetryConfig(), signals, webhooks)
        stack.callback(telemetry.close)
        relays += telemetry.relays
        duties += telemetry.duties
    for relay in relays:
        await relay.enrol()
    return [*(relay.run for relay in relays), *duties]


@contextlib.asynccontextmanager
async def _duties(site: Site, outlets: list[Duty]) -> AsyncIterator[None]:
    """What runs beside the API. Only the leading replica does the leader's part."""
    engine, leadership = Engine(site), site.leadership
    leaders_part = [*outlets, engine.run, *bridges(site)]
    leaders_part.append(partial(keep_pruned, site))
    tasks = [asyncio.create_task(leadership.while_leading(duty)) for duty in leaders_part]
    tasks += [asyncio.create_task(_keep_surveyed(site))]
    lease = asyncio.create_task(leadership.keep())
    try:
        yield
    finally:
        site.stopping = True
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        await engine.stop(STOP_GRACE)
        lease.cancel()
        await leadership.resign()


async def _keep_surveyed(site: Site) -> None:
    """Each replica needs a cluster's size, for the breaker."""
    while True:
        await asyncio.gather(*(c.refresh(IDLE_SURVEY_SECONDS) for c in site.clusters.values()))
        await asyncio.sleep(IDLE_SURVEY_SECONDS)
