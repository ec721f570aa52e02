# For /etc/grafana/provisioning/dashboards/. Copy dashboards/*.json to the path below.
apiVersion: 1
providers:
  - name: gcm-otel
    folder: gcm-otel
    type: file
    options:
      path: /var/lib/grafana/dashboards/gcm-otel
