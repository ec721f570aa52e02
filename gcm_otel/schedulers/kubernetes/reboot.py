"""The pod that reboots a node."""

import math
from typing import Any

from gcm_otel.schedulers.kubernetes.objects import Node, Pod
from gcm_otel.schedulers.kubernetes.settings import RebootPod

LABEL = "gcm-otel.io/reboot"
"""Marks the pod, with the repair's id."""
_BOOT = "gcm-otel.io/boot-id"
_DEADLINE = "gcm-otel.io/start-before"

# Whatever the restart policy, a kubelet that went down before it could report the container's
# start runs it again after the boot.
_GUARD = """\
read -r boot < /proc/sys/kernel/random/boot_id || exit 1
[ "$boot" = "$1" ] || { echo "the node has booted since"; exit 0; }
[ "$(date +%s)" -lt "$2" ] || { echo "too late: the node may be in service again"; exit 1; }
shift 2
exec "$@"
"""


def manifest(
    settings: RebootPod, node: str, boot_id: str, repair_id: str, now: float
) -> dict[str, Any]:
    deadline = str(math.ceil(now + settings.start_within))
    container = {
        "name": "reboot",
        "image": settings.image,
        "command": ["sh", "-c", _GUARD, "reboot", boot_id, deadline],
        "args": settings.command,
        "securityContext": {"privileged": True, "runAsUser": 0},
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    return {
        "metadata": {
            "name": f"gcm-otel-reboot-{repair_id}",
            "namespace": settings.namespace,
            "labels": {LABEL: repair_id, "app.kubernetes.io/managed-by": "gcm-otel"},
            "annotations": {_BOOT: boot_id, _DEADLINE: deadline},
        },
        "spec": {
            "nodeName": node,
            "containers": [container],
            "restartPolicy": "Never",
            "hostPID": True,
            "hostNetwork": True,  # So that it starts on a node whose pod network is broken.
            "priorityClassName": settings.priority_class,
            "tolerations": [{"operator": "Exists"}],
            "automountServiceAccountToken": False,
            "terminationGracePeriodSeconds": 1,
        },
    }


def is_ours(pod: Pod, settings: RebootPod) -> bool:
    return pod.metadata.namespace == settings.namespace and LABEL in pod.metadata.labels


def is_under_way(pod: Pod, node: Node, now: float) -> bool:
    """A pod that has succeeded counts: the command returns before the node goes down."""
    notes = pod.metadata.annotations
    deadline = notes.get(_DEADLINE, "")
    in_time = deadline.isdecimal() and now < float(deadline)
    return in_time and notes.get(_BOOT) == node.boot_id and pod.status.phase != "Failed"
