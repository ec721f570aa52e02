# The verdict of the `stragglers` processor.

rules:
  # The processor has waited for the evidence already. A comparison is no proof of a fault, so there
  # is no action. The verdict 2 is left to GpuThermalSlowdown and GpuPowerBrake.
  GpuStraggler:
    metric: gcm.gpu.straggler
    equals: [1]
    clear_for: 2m
    needs_load: true
    summary: A GPU is slower than its peers
    description: "GPU {pci} runs {percent_slower}% slower than the median of {peer_gpus} in its job: {figures}. Likely cause: {cause}."
    evidence:
      cause: {event: gcm.gpu.straggler, attribute: gcm.cause}
      percent_slower: {event: gcm.gpu.straggler, attribute: gcm.percent_slower}
      usual_percent_slower: {event: gcm.gpu.straggler, attribute: gcm.usual_percent_slower}
      peer_gpus: {event: gcm.gpu.straggler, attribute: gcm.peer_gpus}
      peer_nodes: {event: gcm.gpu.straggler, attribute: gcm.peer_nodes}
      figures: {event: gcm.gpu.straggler, attribute: gcm.figures}
