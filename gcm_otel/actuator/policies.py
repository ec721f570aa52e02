"""The versions of a cluster's policy.

One rule: the latest change wins. An edit is a new version, and so is a config file whose policy
differs from the one that the file had before. An edit therefore outlasts restarts, until someone
changes that cluster's policy in the file.
"""

from collections.abc import Iterable
from typing import Any

import msgspec
import yaml

from gcm_otel.actuator.cluster import Cluster
from gcm_otel.actuator.errors import Conflict, Invalid
from gcm_otel.actuator.policy import Policy
from gcm_otel.actuator.store import Ledger
from gcm_otel.actuator.store.items import Shelf
from gcm_otel.config.document import document_of
from gcm_otel.errors import ConfigError

CONFIG_FILE = "config file"


class PolicyVersion(msgspec.Struct, kw_only=True):
    cluster: str
    version: int
    by: str
    at: float
    reason: str
    changes: list[str]
    """What differs from the version before."""
    policy: dict[str, Any]
    from_file: dict[str, Any]
    """The config file's policy, when it was last read."""


_CURRENT = Shelf("policy", PolicyVersion)
_HISTORY = Shelf("policy-version", PolicyVersion)
IN_FORCE = _CURRENT.scope("")


def as_document(policy: Policy) -> dict[str, Any]:
    """The policy as a config would have it, with every default spelt out."""

    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items() if item is not None}
        return [plain(item) for item in value] if isinstance(value, list) else value

    document: dict[str, Any] = plain(msgspec.to_builtins(policy, enc_hook=str))
    return document


def as_yaml(document: dict[str, Any]) -> str:
    return yaml.safe_dump(document, sort_keys=False, default_flow_style=None, allow_unicode=True)


def read_policy(document: Any) -> Policy:
    """Validates as the config's reader does, but expands no variable. Raises `Invalid`."""
    try:
        return document_of(document, "policy").decode(Policy)
    except ConfigError as error:
        raise Invalid(str(error).partition(" ")[2]) from None  # The line would always be 1.


def current(ledger: Ledger, cluster: Cluster) -> PolicyVersion:
    """Version 0 stands for a policy that has never been stored."""
    if stored := ledger.get(_CURRENT, "", cluster.name):
        return stored
    document = as_document(cluster.file_policy)
    return PolicyVersion(
        cluster=cluster.name,
        version=0,
        by=CONFIG_FILE,
        at=ledger.now,
        reason="",
        changes=[],
        policy=document,
        from_file=document,
    )


def history(ledger: Ledger, cluster: str) -> list[PolicyVersion]:
    """The latest first."""
    return ledger.each(_HISTORY, cluster)[::-1]


def adopt_file(ledger: Ledger, cluster: Cluster) -> None:
    """At the start: a policy that has changed in the config file becomes the next version."""
    before, document = current(ledger, cluster), as_document(cluster.file_policy)
    # Read again, so that a setting which a later release adds is no change.
    if before.version == 0 or as_document(read_policy(before.from_file)) != document:
        before.from_file = document
        _store(ledger, before, document, CONFIG_FILE, "read from the config file")
    put_in_force(ledger, [cluster])


def edit(
    ledger: Ledger, cluster: Cluster, policy: Policy, by: str, reason: str, seen: int | None
) -> PolicyVersion:
    """`seen` is the version that the editor started from."""
    before, document = current(ledger, cluster), as_document(policy)
    if seen not in (None, before.version):
        raise Conflict(
            f"{before.by} has changed the policy since you looked: it is now version "
            f"{before.version}, not {seen}"
        )
    if document == before.policy:
        return before
    stored = _store(ledger, before, document, by, reason)
    put_in_force(ledger, [cluster])
    return stored


def put_in_force(ledger: Ledger, clusters: Iterable[Cluster]) -> None:
    """Begins every write, so that no decision on any replica goes by an outdated policy."""
    stored = {version.cluster: version for version in ledger.each(_CURRENT, "")}
    for cluster in clusters:
        document = stored[cluster.name].policy if cluster.name in stored else None
        if document != cluster.policy_document:
            policy = cluster.file_policy if document is None else read_policy(document)
            cluster.config = msgspec.structs.replace(cluster.config, policy=policy)
            cluster.policy_document = document


def differences(old: Any, new: Any, path: str = "") -> list[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        keys = dict.fromkeys([*old, *new])
        return [d for k in keys for d in differences(old.get(k), new.get(k), f"{path}.{k}")]
    if isinstance(old, list) and isinstance(new, list):
        removed = [f"{path[1:]}: removed {_inline(line)}" for line in old if line not in new]
        return removed + [f"{path[1:]}: added {_inline(line)}" for line in new if line not in old]
    return [] if old == new else [f"{path[1:]}: {_inline(old)} to {_inline(new)}"]


def _inline(value: Any) -> str:
    if isinstance(value, dict):
        return yaml.safe_dump(
            value, sort_keys=False, default_flow_style=True, width=1 << 20
        ).strip()
    return "the default" if value is None else str(value).lower()


def _store(
    ledger: Ledger, before: PolicyVersion, document: dict[str, Any], by: str, reason: str
) -> PolicyVersion:
    version = msgspec.structs.replace(
        before,
        version=before.version + 1,
        by=by,
        at=ledger.now,
        reason=reason,
        changes=differences(before.policy, document),
        policy=document,
    )
    ledger.put(_CURRENT, "", version.cluster, version)
    ledger.put(_HISTORY, version.cluster, f"{version.version:09}", version)
    if version.changes or before.version:
        note = f"version {version.version}: {'; '.join(version.changes) or 'no difference'}"
        detail = {"version": version.version, "reason": reason, "policy": document}
        ledger.audit("policy.changed", version.cluster, by, note, detail=detail)
    return version
