# An agent in a DaemonSet's pod, with hostPID, hostNetwork, and the host's / mounted at /host.
receivers:
  nvml: {expected_gpus: 8}
  kmsg:
  infiniband: {optional: true}
  npd:                          # Node Problem Detector, on the node's loopback.
  kubernetes:                   # The node's own conditions. The pod's account must get nodes.

processors:
  jobs:                         # Asks the kubelet which pod has which GPU.
  stragglers:                   # Compares each GPU with the others of its job.
  xid:
  classify:
    # NPD asks for a reprovision whichever disk fails, unless it is seen to be a volume of a pod.
    # Where nodes have data disks, or NPD serves no /conditions, leave that verdict to kmsg:
    # alerts:
    #   NpdReadonlyFilesystem: {action: none}
    #   NpdXfsShutdown: {action: none}

exporters:
  prometheus:
    listen: "[${env:POD_IP:-127.0.0.1}]:9469"
  actuator:
    endpoint: ${env:GCM_ACTUATOR:-http://gcm-otel-actuator:9470}
    token_file: /etc/gcm-otel/agent.token

service:
  cluster: ${env:GCM_CLUSTER:-research}
  node: ${env:NODE_NAME:-}      # From the downward API: spec.nodeName.
  root: /host
  state_dir: /var/lib/gcm-otel  # A hostPath, so that cursors and alerts outlive the pod.
  pipelines:
    health:
      receivers: [nvml, kmsg, infiniband, npd, kubernetes]
      processors: [jobs, stragglers, xid, classify]
      exporters: [prometheus, actuator]
