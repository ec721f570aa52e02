#!/usr/bin/env python3
"""Power-cycles a machine through its BMC, with Redfish's ComputerSystem.Reset.

It sends ForceOff and then On, and waits for each to show in PowerState. PowerCycle is one call, but
many BMCs lack it, and PowerState reads On both before and after it.
"""

import argparse
import base64
import http.client
import json
import ssl
import sys
import time
from pathlib import Path
from urllib.parse import urlsplit


class Failure(Exception):
    pass


class Bmc:
    """Follows no redirect and takes only paths, so the password goes to this host alone."""

    def __init__(self, url: str, credentials: Path, ca_file: Path | None) -> None:
        self.url = urlsplit(url)
        if self.url.scheme != "https" or not self.url.hostname:
            raise Failure("give the BMC as https://HOST")
        login = credentials.read_bytes().rstrip(b"\r\n")
        if b":" not in login or b"\n" in login:
            raise Failure(f"{credentials} must hold one line, USER:PASSWORD")
        self.headers = {
            "Authorization": f"Basic {base64.b64encode(login).decode()}",
            "Accept": "application/json",
            "Content-Type": "application/json",
            "OData-Version": "4.0",
        }
        self.tls = ssl.create_default_context(cafile=ca_file)

    def call(self, path: str, body: dict | None = None) -> dict:
        method, data = ("GET", None) if body is None else ("POST", json.dumps(body))
        connection = http.client.HTTPSConnection(
            self.url.hostname, self.url.port, timeout=30, context=self.tls
        )
        try:
            connection.request(method, urlsplit(path).path, data, self.headers)
            response = connection.getresponse()
            text = response.read().decode(errors="replace")
        finally:
            connection.close()
        if not 200 <= response.status < 300:
            raise Failure(f"{method} {path}: {response.status} {' '.join(text.split())[:300]}")
        return json.loads(text) if body is None else {}


def find_system(bmc: Bmc, name: str | None) -> str:
    members = bmc.call(bmc.call("/redfish/v1/")["Systems"]["@odata.id"])["Members"]
    paths = {m["@odata.id"].rstrip("/").rpartition("/")[2]: m["@odata.id"] for m in members}
    if name is None and len(paths) == 1:
        (name,) = paths
    if name not in paths:  # A chassis has several, and a GPU baseboard can be a system too.
        raise Failure(f"choose a system with --system: this BMC has {', '.join(paths) or 'none'}")
    return paths[name]


def allowed_resets(bmc: Bmc, action: dict) -> list[str] | None:
    """None where the BMC does not say."""
    if info := action.get("@Redfish.ActionInfo"):
        for parameter in bmc.call(info)["Parameters"]:
            if parameter["Name"] == "ResetType":
                return parameter.get("AllowableValues")
    return action.get("ResetType@Redfish.AllowableValues")


def await_power(bmc: Bmc, system: str, wanted: str, timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while True:
        try:
            if (state := bmc.call(system)["PowerState"]) == wanted:
                return
        except (Failure, OSError, http.client.HTTPException) as error:
            state = f"unknown ({error})"  # A BMC can be busy while power changes.
        if time.monotonic() > deadline:
            raise Failure(f"power is {state}, not {wanted}, after {timeout:g}s")
        time.sleep(0.5)


def power_cycle(bmc: Bmc, options: argparse.Namespace) -> None:
    system = find_system(bmc, options.system)
    found = bmc.call(system)
    action = found["Actions"]["#ComputerSystem.Reset"]
    allowed = allowed_resets(bmc, action)
    if allowed is not None and not {"ForceOff", "On"} <= set(allowed):
        raise Failure(f"ForceOff and On are needed, and the BMC allows {', '.join(allowed)}")
    if found["PowerState"] != "Off":
        bmc.call(action["target"], {"ResetType": "ForceOff"})
        await_power(bmc, system, "Off", options.timeout)
        time.sleep(options.rest)
    bmc.call(action["target"], {"ResetType": "On"})
    await_power(bmc, system, "On", options.timeout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("url", help="the BMC, as https://HOST")
    parser.add_argument("--credentials", type=Path, required=True, help="holds USER:PASSWORD")
    parser.add_argument("--ca-file", type=Path, help="default: the system's certificates")
    parser.add_argument("--system", help="its Id, where the BMC has several")
    parser.add_argument("--rest", type=float, default=10, help="seconds off (default: 10)")
    parser.add_argument("--timeout", type=float, default=120, help="seconds for each change")
    options = parser.parse_args()
    try:
        power_cycle(Bmc(options.url, options.credentials, options.ca_file), options)
    except KeyError as error:
        sys.exit(f"{options.url}: its answer lacks {error}")
    except (Failure, OSError, ValueError, http.client.HTTPException) as error:
        sys.exit(f"{options.url}: {error}")


if __name__ == "__main__":
    main()
