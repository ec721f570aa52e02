"""Runs the agent's parser and rules over saved logs."""

from gcm_otel.scan.files import LogSource, oldest_first
from gcm_otel.scan.review import Review, offline_processors

__all__ = ["LogSource", "Review", "offline_processors", "oldest_first"]
