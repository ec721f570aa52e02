"""The dashboards, and the script that writes them: `python -m gcm_otel.configs.grafana`."""
