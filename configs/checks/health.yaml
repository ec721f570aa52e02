# Only looks, so it is safe beside a job. For Slurm's HealthCheckProgram.
checks:
  - {type: gpu, expected_gpus: 8, timeout: 30s}
  - {type: infiniband, expected_rails: 8, timeout: 10s}
  - {type: command, name: scratch, command: [/usr/bin/mountpoint, /scratch], timeout: 5s}
