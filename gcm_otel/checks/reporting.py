"""Where results go: to the running agent, or else straight to a collector and the actuator."""

import asyncio
import base64
import hashlib
import logging
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from gcm_otel import registry
from gcm_otel.client import Client
from gcm_otel.component import Context, Exporter
from gcm_otel.errors import InputError, explain
from gcm_otel.node import NodeIdentity
from gcm_otel.runtime import control
from gcm_otel.signals import Severity

from .base import CheckResult, Verdict
from .devices import AGENT_ALERT

log = logging.getLogger(__name__)

DETECTOR = "gcm-otel-check"
_MAX_MESSAGE = 40_000
"""In base64 it must fit the 64 KiB of a line on the agent's socket."""
_SEVERITIES = {Verdict.FAIL: Severity.ERROR, Verdict.UNKNOWN: Severity.WARN}


def tell_agent(state_dir: Path, results: Sequence[CheckResult], job: Mapping[str, str]) -> bool:
    """Whether an agent took them all."""
    # The agent has asked for the repair of its own alert already.
    told = [replace(r, action=None) if AGENT_ALERT in r.evidence else r for r in results]
    message = msgspec.json.encode({"results": told, "job": dict(job)})
    if len(message) > _MAX_MESSAGE and (half := len(told) // 2):
        return all(tell_agent(state_dir, part, job) for part in (told[:half], told[half:]))
    try:
        answer = control.ask(state_dir, f"results {base64.urlsafe_b64encode(message).decode()}")
    except (FileNotFoundError, ConnectionRefusedError):
        return False
    except OSError as error:
        answer = explain(error).encode()
    if answer.strip() != b"ok":
        cause = answer[:200].decode(errors="replace").strip() or "no answer"
        log.warning("the agent did not take the results: %s", cause)
    return answer.strip() == b"ok"


async def export(
    node: NodeIdentity, results: Sequence[CheckResult], job: Mapping[str, str]
) -> None:
    """To the collector that the environment names, if it names one. A failure is only logged."""

    def variable(name: str) -> str:
        own, shared = (os.environ.get(f"OTEL_EXPORTER_OTLP_{s}{name}", "") for s in ("LOGS_", ""))
        return own.strip() or shared.strip()

    if not variable("ENDPOINT"):
        return
    now = time.time_ns()
    events = [
        r.event(r.summary, now, _SEVERITIES.get(r.result, Severity.INFO), attributes=job)
        for r in results
    ]
    try:
        name = "otlp" if variable("PROTOCOL") == "grpc" else "otlphttp"
        kind: Any = registry.load(registry.Role.EXPORTER, name)
        exporter: Exporter[Any] = kind(kind.config_type(metrics=False), Context(node, name))
        try:
            async with asyncio.timeout(exporter.config.timeout):
                await exporter.export_events(events)
        finally:
            await exporter.close()
    except Exception as error:
        log.warning("the results were not exported: %s", explain(error))


def request_repairs(
    client: Client,
    node: NodeIdentity,
    results: Sequence[CheckResult],
    job: Mapping[str, str],
) -> None:
    """One request for each fault and boot, however often the check runs."""
    for result in results:
        if result.action is None:
            continue
        fault = (node.cluster, node.name, node.boot_id, result.check, result.pci, result.device)
        facts = {"pci": result.pci, "device": result.device, "xid": result.xid, "job": dict(job)}
        body = {
            "cluster": node.cluster,
            "node": node.name,
            "action": result.action,
            "detector": DETECTOR,
            "request_id": hashlib.sha256(repr((*fault, result.action.value)).encode()).hexdigest(),
            "evidence": result.evidence
            | {key: value for key, value in facts.items() if value}
            | {"check": result.check, "summary": result.summary},
        }
        try:
            repair = client.call("POST", "/v1/repairs", dict[str, Any], body)
        except InputError as error:
            log.warning("no repair was requested for %s: %s", result.check, error)
        else:
            log.info("%s is evidence in repair %s", result.check, repair.get("id"))
