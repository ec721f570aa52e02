"""Starts and stops an actuator."""

import contextlib
import logging
import os
from collections.abc import AsyncIterator
from pathlib import Path

from aiohttp import web

from gcm_otel.actuator.access import Keyring, generate_tokens
from gcm_otel.actuator.api.app import application
from gcm_otel.actuator.config import ActuatorConfig
from gcm_otel.actuator.site import Site
from gcm_otel.actuator.store import Database
from gcm_otel.config import Address
from gcm_otel.errors import InputError, explain

log = logging.getLogger(__name__)


@contextlib.asynccontextmanager
async def running(config: ActuatorConfig, state_dir: Path) -> AsyncIterator[tuple[Site, str]]:
    """An actuator and its URL, for the length of the block."""
    try:
        keyring = Keyring(config.tokens or generate_tokens(state_dir / "tokens"))
    except OSError as error:
        raise InputError(f"cannot write generated tokens: {explain(error)}") from None
    async with contextlib.AsyncExitStack() as stack:
        database = Database(config.database or f"sqlite:///{state_dir / 'actuator.db'}")
        stack.push_async_callback(database.close)
        site = Site(config, database, keyring)
        # Bodies are inflated by us, under a limit.
        runner = web.AppRunner(
            application(site), access_log=None, auto_decompress=False, shutdown_timeout=5
        )
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        try:
            await web.TCPSite(runner, config.listen.host, config.listen.port, backlog=2048).start()
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else explain(error)
            raise InputError(f"cannot listen on {config.listen}: {cause}") from None
        url = f"http://{Address(config.listen.host, runner.addresses[0][1])}"
        log.info("the actuator is listening on %s", url)
        try:
            yield site, url
        finally:
            site.stopping = True
