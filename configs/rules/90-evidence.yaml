# Evidence for other alerts.

rules:
  GpuDriverMessage:
    event: gcm.kernel.fault
    where: {gcm.kind: gpu_driver}
    degraded: false
    companion: true
    evidence_only: true
    incident: [reset, lost, memory, nvlink, suspect, application]
    summary: The GPU driver logged details of a fault
