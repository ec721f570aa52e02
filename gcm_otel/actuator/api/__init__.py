"""The actuator's HTTP API."""
