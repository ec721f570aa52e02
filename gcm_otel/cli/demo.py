"""`gcm-otel demo`."""

import asyncio
import logging
import tempfile
from pathlib import Path

import click

from gcm_otel.cli.options import format_option
from gcm_otel.cli.output import print_json
from gcm_otel.errors import ComponentError


@click.command("demo")
@format_option
def command(output: str) -> int:
    """Take a simulated node through the real pipeline into an actuator.

    It needs no GPU and no root, and writes only to a temporary folder.
    """
    from gcm_otel.demo.story import play

    log = logging.getLogger("gcm_otel")
    if not log.isEnabledFor(logging.DEBUG):
        log.setLevel(logging.WARNING)
    with tempfile.TemporaryDirectory(prefix="gcm-otel-demo-") as folder:
        try:
            repairs = asyncio.run(play(Path(folder), narrate=output == "table"))
        except ComponentError as error:
            log.error("%s", error)
            return 1
    if output == "json":
        for repair in repairs:
            print_json(repair)
    return 0
