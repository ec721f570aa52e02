# Agents push to VictoriaMetrics, started with
#   -opentelemetry.usePrometheusNaming -relabelConfig=victoriametrics-relabel.yaml
#
#   exporters:
#     otlphttp: {endpoint: "http://victoriametrics:8428/opentelemetry", logs: false}
#
# It makes a label of each resource attribute, and no `job` or `instance`. These rules give the
# labels that Prometheus would, so that an upgrade of the agent starts no new series either.
- if: '{service_name="gcm-otel"}'
  source_labels: [service_namespace, service_name]
  separator: /
  target_label: job
- if: '{service_name="gcm-otel"}'
  source_labels: [service_instance_id]
  target_label: instance
- if: '{service_name="gcm-otel"}'
  action: labeldrop
  regex: service_(name|namespace|instance_id|version)|host_(name|id)|gcm_cluster
