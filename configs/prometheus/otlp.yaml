# Agents push to Prometheus 3, started with --web.enable-otlp-receiver:
#
#   exporters:
#     otlphttp: {endpoint: "http://prometheus:9090/api/v1/otlp", logs: false}
#
# Leave `otlp.translation_strategy` at its default. No resource attribute needs promoting.
global:
  evaluation_interval: 15s

rule_files: [alerts.yaml]

storage:
  tsdb:
    # After an outage an agent sends what it has queued, which would be refused as too old.
    out_of_order_time_window: 30m
