"""Runs schemathesis against an actuator of its own: `python -m fuzz.api [schemathesis options]`."""

import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tests.support.actuator import actuator_config, actuator_process, token
from tests.support.harness import REPOSITORY

URL, OUTCOMES = "GCM_FUZZ_URL", "outcomes.txt"
"""How `api_hooks` learns of the actuator, and where it notes the status of each call."""
POLICY = {
    "limits": dict.fromkeys(("concurrent", "unavailable", "external_per_hour"), 1_000_000),
    "breaker": {"nodes": 1_000_000},
    "node_bisection": {"enabled": True, "wait_for_alerts": "0s", "per_day": 1_000_000},
    "auto_approve": [{"action": "reboot", "alert": "GpuXid", "xid": [79]}],
}
# With no scheduler and no action of its own, no call can reach a machine.
_CLUSTER = {
    "scheduler": {"type": "none"},
    "actions": {"migrate": {"type": "subscriber"}},
    "validate": {"type": "command", "command": ["true"]},
    "poll_interval": "100ms",
    "policy": POLICY,
}
_CHECKS = (
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_schema_conformance",
)


def main() -> int:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / OUTCOMES).touch()
        env = {"GCM_OTEL_STATE_DIR": name, "no_proxy": "127.0.0.1"}
        with actuator_process(folder, actuator_config(folder, _CLUSTER), env) as actuator:
            command = [
                *(Path(sys.executable).with_name("schemathesis"), "run"),
                *(f"{actuator.url}/v1/openapi.json", "--url", actuator.url),
                *("--header", f"Authorization: Bearer {token('operator')}"),
                *("--checks", ",".join(_CHECKS)),
                *("--exclude-path", "/v1/events"),  # A stream, which never ends.
                *sys.argv[1:],
            ]
            env |= {"SCHEMATHESIS_HOOKS": "fuzz.api_hooks", "PYTHONPATH": str(REPOSITORY)}
            env[URL] = actuator.url
            code = subprocess.run(command, cwd=folder, env=os.environ | env).returncode
            _tell_reach((folder / OUTCOMES).read_text().splitlines())
            log = actuator.log.read_text()
            if "Traceback" in log or actuator.process.poll() is not None:
                print(f"The actuator stopped, or logged a traceback:\n{log[-8000:]}")
                return 1
            return code


def _tell_reach(outcomes: list[str]) -> None:
    calls = [line.rpartition(" ")[::2] for line in outcomes]
    taken = Counter(operation for operation, status in calls if status.startswith("2"))
    print("Calls that succeeded, of those made:")
    for operation, made in sorted(Counter(operation for operation, _ in calls).items()):
        print(f"{taken[operation]:6} of {made:6}  {operation}")


if __name__ == "__main__":
    sys.exit(main())
