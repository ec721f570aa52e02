"""Simulated hardware under the real pipeline and actuator."""
