"""gcm-otel takes a GPU node from fault to healthy again."""

__version__ = "0.1.0"
