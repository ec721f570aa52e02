"""Subtasks on Kubernetes: a lock on each node, and one PyTorchJob for each group."""

from .launching import KubernetesLauncher
from .settings import KubernetesLauncherSettings

launcher = KubernetesLauncher

__all__ = ["KubernetesLauncherSettings", "launcher"]
