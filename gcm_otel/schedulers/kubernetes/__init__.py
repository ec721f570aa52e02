"""The Kubernetes API. lightkube is loaded at the first call, not with this package."""

from gcm_otel.schedulers.kubernetes.api import KubernetesApi, KubernetesError
from gcm_otel.schedulers.kubernetes.nodes import KubernetesNode, get_node, list_nodes
from gcm_otel.schedulers.kubernetes.settings import KubernetesSettings

__all__ = [
    "KubernetesApi",
    "KubernetesError",
    "KubernetesNode",
    "KubernetesSettings",
    "get_node",
    "list_nodes",
]
