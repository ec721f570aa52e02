"""The OpenTelemetry protocol: encoding signals, and sending them."""
