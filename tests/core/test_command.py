import contextlib
from pathlib import Path

import pytest

from gcm_otel.command import ProgramMissing, ProgramTimedOut, run_program
from tests.support.harness import eventually


async def test_output_status_and_input():
    script = 'cat; printf "$A\\377"; echo oh no >&2; exit 4'
    finished = await run_program(["sh", "-c", script], 30, {"A": "b"}, stdin=b"a")
    assert (finished.stdout, finished.complaint()) == ("ab\ufffd", "sh exited 4: oh no")


async def test_a_variable_can_be_unset(monkeypatch):
    monkeypatch.setenv("A", "inherited")
    assert (
        await run_program(["sh", "-c", 'printf "${A-unset}"'], 30, {"A": None})
    ).stdout == "unset"


async def test_a_missing_program_is_named():
    with pytest.raises(ProgramMissing, match="cannot run no-such-program: No such file"):
        await run_program(["no-such-program"], 1)


@pytest.mark.parametrize("ending", ["wait", "exit"])
async def test_no_grandchild_is_left(tmp_path, ending):
    with pytest.raises(ProgramTimedOut) if ending == "wait" else contextlib.nullcontext():
        await run_program(
            ["sh", "-c", f'sleep 60 & echo $! > "$0"; {ending}', str(tmp_path / "pid")], 1
        )
    status = Path(f"/proc/{(tmp_path / 'pid').read_text().strip()}/status")
    await eventually(lambda: not status.exists() or "zombie" in status.read_text())
