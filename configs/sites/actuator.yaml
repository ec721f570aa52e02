# The actuator of one site.
listen: 127.0.0.1:9470
database: sqlite:////var/lib/gcm-otel/actuator.db

tokens:
  - {name: agents, role: agent, token_file: /etc/gcm-otel/agent.token}
  - {name: ops, role: operator, token_file: /etc/gcm-otel/ops.token}

clusters:
  research:
    scheduler: {type: slurm}
