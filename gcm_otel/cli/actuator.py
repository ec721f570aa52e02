"""`gcm-otel actuator`."""

import asyncio
import signal
from pathlib import Path

import click

from gcm_otel.cli.options import config_option
from gcm_otel.config.agent import default_state_dir


@click.command("actuator")
@config_option
def command(config: Path | None) -> None:
    """Run the actuator, which takes repair requests.

    With no config it serves on loopback, with SQLite and generated tokens in the state folder.
    """
    asyncio.run(_serve(config))


async def _serve(config: Path | None) -> None:
    from gcm_otel.actuator.config import load_actuator_config
    from gcm_otel.actuator.server import running

    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with running(load_actuator_config(config), default_state_dir()):
        await stop.wait()
