"""PyTorchJobs and their pods, with only the fields that a bisection reads."""

from datetime import datetime
from typing import Any, ClassVar

import msgspec
from lightkube.core import resource
from lightkube.generic_resource import create_namespaced_resource
from lightkube.resources import core_v1

from gcm_otel.schedulers.kubernetes import objects

SESSION = "gcm-otel.io/bisect-session"
SUBTASK = "gcm-otel.io/bisect-subtask"
JOB_NAME = "training.kubeflow.org/job-name"
HOSTNAME = "kubernetes.io/hostname"
MAIN = "pytorch"
"""The operator insists on a container of this name."""

PyTorchJob: Any = create_namespaced_resource("kubeflow.org", "v1", "PyTorchJob", "pytorchjobs")


def labels_of(session: str) -> dict[str, str]:
    return {SESSION: session, "app.kubernetes.io/managed-by": "gcm-otel"}


class _Object(msgspec.Struct, rename="camel", kw_only=True):
    pass


class _Owner(_Object):
    kind: str
    name: str


class _Metadata(_Object, kw_only=True):
    name: str
    namespace: str = ""
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    creation_timestamp: datetime
    deletion_timestamp: datetime | None = None
    owner_references: tuple[_Owner, ...] = ()


class _JobStatus(_Object):
    conditions: tuple[objects.Condition, ...] = ()
    start_time: datetime | None = None


class Job(resource.NamespacedResourceG, _Object):
    _api_info: ClassVar[resource.ApiInfo] = resource.api_info(PyTorchJob)  # type: ignore[misc]
    metadata: _Metadata
    spec: dict[str, Any] = {}
    status: _JobStatus = msgspec.field(default_factory=_JobStatus)

    def condition(self, *kinds: str) -> objects.Condition | None:
        """The first of these that is true."""
        true = {found.type: found for found in self.status.conditions if found.status == "True"}
        return next((true[kind] for kind in kinds if kind in true), None)


class Phase(_Object):
    reason: str = ""
    message: str = ""
    exit_code: int = 0


class State(_Object):
    waiting: Phase | None = None
    running: Phase | None = None
    terminated: Phase | None = None


class _Container(_Object):
    name: str
    state: State = msgspec.field(default_factory=State)


class _PodSpec(_Object):
    node_name: str = ""


class _PodStatus(_Object):
    phase: str = ""
    reason: str = ""
    message: str = ""
    conditions: tuple[objects.Condition, ...] = ()
    container_statuses: tuple[_Container, ...] = ()
    init_container_statuses: tuple[_Container, ...] = ()


class Pod(resource.NamespacedResourceG, _Object):
    _api_info: ClassVar[resource.ApiInfo] = resource.api_info(core_v1.Pod)  # type: ignore[misc]
    metadata: _Metadata
    spec: _PodSpec
    status: _PodStatus = msgspec.field(default_factory=_PodStatus)

    @property
    def has_ended(self) -> bool:
        return self.status.phase in ("Succeeded", "Failed")

    @property
    def states(self) -> dict[str, State]:
        containers = (*self.status.init_container_statuses, *self.status.container_statuses)
        return {container.name: container.state for container in containers}

    @property
    def main(self) -> State:
        return self.states.get(MAIN, State())


class Occupant(resource.NamespacedResourceG, objects.Pod):
    """Anyone's pod, as a drain sees it."""

    _api_info: ClassVar[resource.ApiInfo] = resource.api_info(core_v1.Pod)  # type: ignore[misc]
