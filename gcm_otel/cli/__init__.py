"""The `gcm-otel` command. Each subcommand is imported only when it is used."""

import gc
import importlib
import logging
import os
import sys
from typing import NoReturn

import click

from gcm_otel import __version__
from gcm_otel.errors import InputError
from gcm_otel.text import printable

BAD_INPUT = 3

COMMANDS = (
    "bisect",
    "bisections",
    "check",
    "offenders",
    "repairs",
    "nodes",
    "silences",
    "pause",
    "resume",
    "breaker",
    "policy",
    "replay",
    "actuator",
    "components",
    "demo",
    "doctor",
    "run",
    "scan",
    "status",
    "top",
    "validate",
    "xid",
)
"""Each is a module of this package with a `command`."""


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"{__name__}.{cmd_name}").command
        return command


class _LogFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:  # noqa: N802
        time = self.formatTime(record, "%Y-%m-%dT%H:%M:%S")
        return f"{time} {record.levelname.lower()}: {printable(record.message)}"


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="gcm-otel")
@click.option("-v", "--verbose", is_flag=True, help="Log details and tracebacks.")
def cli(verbose: bool) -> None:
    """Take a GPU node from fault to healthy again."""
    handler = logging.StreamHandler()
    handler.setFormatter(_LogFormatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.getLogger("gcm_otel").setLevel(logging.DEBUG if verbose else logging.INFO)


def main() -> NoReturn:
    gc.set_threshold(10_000)  # At the default of 700, start-up collects often and finds nothing.
    try:
        code = cli.main(prog_name="gcm-otel", standalone_mode=False)
        sys.stdout.flush()
    except click.ClickException as error:
        error.show()
        code = BAD_INPUT
    except InputError as error:
        print(f"gcm-otel: {printable(str(error))}", file=sys.stderr)
        code = BAD_INPUT
    except click.Abort:
        code = 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        code = 141
    sys.exit(code or 0)
