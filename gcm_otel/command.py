"""Runs another program: without a shell, under a deadline, and leaving no child behind."""

import asyncio
import contextlib
import os
import signal
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import IO

from gcm_otel.errors import ComponentError

MAX_OUTPUT = 256 << 20


class ProgramMissing(ComponentError):
    """The program could not be started, so it has done nothing."""


class ProgramTimedOut(ComponentError):
    """The program was killed at its deadline, and may have done part of its work."""


@dataclass(frozen=True, slots=True)
class Finished:
    program: str
    code: int
    """Negative for a signal."""
    stdout: str
    stderr: str

    def complaint(self) -> str:
        """The exit status, and the program's last words."""
        words = " ".join((self.stderr.strip() or self.stdout.strip())[-400:].split())
        ending = f"exited {self.code}" if self.code >= 0 else f"died of signal {-self.code}"
        return f"{self.program} {ending}" + (f": {words}" if words else "")


async def run_program(
    command: Sequence[str],
    timeout: float,
    env: Mapping[str, str | None] | None = None,
    *,
    stdin: bytes = b"",
    outlives_us: bool = False,
) -> Finished:
    """`env` adds to ours, and `None` there unsets. With `outlives_us`, the program runs on if this
    call is cancelled."""
    variables = {**os.environ, **(env or {})}
    # Unlike pipes, files do not make us wait for a grandchild, nor break a program that runs on.
    with scratch_file() as given, scratch_file() as out, scratch_file() as err:
        given.write(stdin)
        given.seek(0)
        try:
            child = await asyncio.create_subprocess_exec(
                *command,
                stdin=given,
                stdout=out,
                stderr=err,
                env={name: value for name, value in variables.items() if value is not None},
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            raise ProgramMissing(f"cannot run {command[0]}: {cause}") from None
        # An action is not cut short for talking too much.
        guard = asyncio.create_task(_end_flood(child.pid, [] if outlives_us else [out, err]))
        try:
            async with asyncio.timeout(timeout):
                code = await child.wait()
        except TimeoutError:
            _kill_group(child.pid)
            with contextlib.suppress(TimeoutError):  # It may be stuck in the kernel.
                async with asyncio.timeout(1):
                    await child.wait()
            raise ProgramTimedOut(f"{command[0]} did not finish within {timeout:g}s") from None
        except asyncio.CancelledError:
            if not outlives_us:
                _kill_group(child.pid)
            raise
        finally:
            guard.cancel()
        if not outlives_us:
            _kill_group(child.pid)  # Whatever it has left running.
        return Finished(command[0], code, _text(out, command[0]), _text(err, command[0]))


async def _end_flood(pid: int, files: Sequence[IO[bytes]]) -> None:
    """Its output is held in memory, which a program in a loop would fill before its deadline."""
    while all(os.fstat(file.fileno()).st_size <= MAX_OUTPUT for file in files):  # noqa: ASYNC110
        await asyncio.sleep(0.1)
    _kill_group(pid)


def scratch_file() -> IO[bytes]:
    """In memory, since the disk of a sick node may be full or read-only."""
    if hasattr(os, "memfd_create"):
        return os.fdopen(os.memfd_create("gcm-otel"), "w+b")
    return tempfile.TemporaryFile()


def _kill_group(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def _text(file: IO[bytes], program: str) -> str:
    if file.seek(0, os.SEEK_END) > MAX_OUTPUT:
        raise ComponentError(f"{program} printed more than {MAX_OUTPUT >> 20} MiB")
    file.seek(0)
    return file.read().decode(errors="replace")
