# Prometheus scrapes each agent's `prometheus` exporter.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: gcm-otel
    # Keeps the agent's job="<cluster>/gcm-otel" and instance="<node>", which every query uses.
    honor_labels: true
    static_configs:
      - targets: ["n001:9469", "n002:9469"]
