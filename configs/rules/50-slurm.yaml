# What Slurm says of its nodes.

rules:
  # People and the actuator drain nodes on purpose, so this asks for no repair.
  SlurmNodeUnavailable:
    metric: gcm.slurm.node.unavailable
    above: 0
    summary: A node is out of service in Slurm
    description: "{node} is {state} in Slurm. Reason: {reason}"
    evidence:
      state: {event: gcm.slurm.node, attribute: gcm.slurm.state}
      reason: {event: gcm.slurm.node, attribute: gcm.slurm.reason}
