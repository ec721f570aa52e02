"""Runs schemathesis against an actuator of its own: `python -m fuzz.api [schemathesis options]`."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.actuator import actuator_config, actuator_process, token

# Without real names, nearly every call would end at a 404.
_SETTINGS = """\
[parameters]
"path.cluster" = "research"
"path.node" = "n001"
"body.cluster" = "research"
"body.node" = "n001"
"""


def main() -> int:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "schemathesis.toml").write_text(_SETTINGS)
        env = {"GCM_OTEL_STATE_DIR": name, "no_proxy": "127.0.0.1"}
        # It has no scheduler and no actions, so no call can reach a machine.
        with actuator_process(folder, actuator_config(folder), env) as actuator:
            actuator.request()
            command = [
                *(Path(sys.executable).with_name("schemathesis"), "run"),
                *(f"{actuator.url}/v1/openapi.json", "--url", actuator.url),
                *("--header", f"Authorization: Bearer {token('operator')}"),
                *("--checks", "not_a_server_error,response_schema_conformance"),
                *("--exclude-path", "/v1/events"),  # A stream, which never ends.
                *sys.argv[1:],
            ]
            code = subprocess.run(command, cwd=folder, env=os.environ | env).returncode
            log = actuator.log.read_text()
            # aiohttp logs a traceback with the 400 that it gives for broken HTTP.
            failures = log.count("Traceback") - log.count("BadHttpMessage: 400")
            if failures or actuator.process.poll() is not None:
                print(f"The actuator stopped, or logged a traceback:\n{log[-8000:]}")
                return 1
            return code


if __name__ == "__main__":
    sys.exit(main())
