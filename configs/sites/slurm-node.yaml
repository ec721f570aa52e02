# An agent on a bare-metal Slurm compute node with eight GPUs.
receivers:
  nvml: {expected_gpus: 8}
  kmsg:
  infiniband:

processors:
  xid:
  classify:

exporters:
  otlphttp:
    endpoint: ${env:OTEL_EXPORTER_OTLP_ENDPOINT:-http://127.0.0.1:4318}
  actuator:
    endpoint: ${env:GCM_ACTUATOR:-http://127.0.0.1:9470}
    token_file: /etc/gcm-otel/agent.token

service:
  cluster: ${env:GCM_CLUSTER:-research}
  pipelines:
    health:
      receivers: [nvml, kmsg, infiniband]
      processors: [xid, classify]
      exporters: [otlphttp, actuator]
