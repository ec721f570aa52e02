"""Slurm and Kubernetes, for the receivers and the actuator."""
