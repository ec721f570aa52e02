"""What every part of a running actuator shares."""

from dataclasses import dataclass

from gcm_otel.actuator.access import Keyring
from gcm_otel.actuator.config import ActuatorConfig, ClusterConfig, NoScheduler
from gcm_otel.actuator.errors import Invalid, NotFound
from gcm_otel.actuator.store import Database
from gcm_otel.schedulers.hostlist import is_node_name
from gcm_otel.text import unknown

_ANY_CLUSTER = ClusterConfig(scheduler=NoScheduler())


@dataclass(slots=True)
class Site:
    config: ActuatorConfig
    database: Database
    keyring: Keyring
    stopping: bool = False

    def cluster(self, name: str) -> ClusterConfig:
        if name in self.config.clusters:
            return self.config.clusters[name]
        if not self.config.clusters and is_node_name(name):
            return _ANY_CLUSTER
        raise NotFound(unknown("cluster", name[:100], self.config.clusters))

    def check_node(self, cluster: str, node: str) -> None:
        scheduler = self.cluster(cluster).scheduler
        if not is_node_name(node):
            raise Invalid(
                f'"{node[:100]}" is not a node name: use letters, digits, dots and dashes'
            )
        if isinstance(scheduler, NoScheduler) and scheduler.nodes and node not in scheduler.nodes:
            raise NotFound(f'unknown node "{node}": cluster "{cluster}" has {scheduler.nodes}')
