"""A stream that cannot be written never passes for a verdict on the node."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.support.harness import GCM_OTEL, gcm_otel

XID = "NVRM: Xid (PCI:0000:3b:00): 13, pid=1, name=train, Graphics Exception\n"


def run(*arguments, **streams):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **streams}
    return subprocess.run([*GCM_OTEL, *arguments], env=env, text=True, timeout=60, **streams)


@pytest.fixture
def full():
    with Path("/dev/full").open("w") as stream:
        yield stream


@pytest.mark.parametrize("arguments", [["nonsense"], ["validate", "-c", "absent.yaml"]])
def test_bad_input_exits_3_though_it_cannot_be_told(full, arguments):
    assert run(*arguments, stderr=full).returncode == 3
    closed = run(*arguments, preexec_fn=lambda: os.close(2))
    assert (closed.returncode, closed.stdout) == (3, "")


@pytest.mark.parametrize("lines", [1, 1000])
@pytest.mark.parametrize("output", ["table", "json"])
def test_output_that_is_lost_is_no_degraded_node(full, lines, output):
    scan = ("scan", "-", "--events", "--format", output)
    done = run(*scan, input=XID * lines, stdout=full)
    assert (done.returncode, done.stderr) == (
        3,
        "gcm-otel: cannot write the output: No space left on device\n",
    )
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "w") as unread:
        done = run(*scan, input=XID * lines, stdout=unread)
    assert (done.returncode, done.stderr) == (141, "")


def test_text_that_the_locale_lacks_is_spelt_out():
    scan = ("scan", "-", "--events", "--node", "n\u0153ud")
    done = gcm_otel(*scan, input=XID, env={"PYTHONIOENCODING": "latin-1"})
    assert (done.returncode, r"n\u0153ud" in done.stdout) == (0, True)
