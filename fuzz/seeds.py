"""Valid input of each kind, for a fuzzer to start from."""

_XID = "NVRM: Xid (PCI:0000:3b:00): 79, pid=7, name=python3, GPU has fallen off the bus."

KERNEL = (
    f"4,1021,5000123,-;{_XID}\n SUBSYSTEM=pci\n",
    f"n001: [Mon Feb  3 10:00:00 2025] \x1b[31m{_XID}\x1b[0m\r\n",
    f"Feb  3 10:00:00 n001 kernel: message repeated 3 times: [ {_XID}]\n-- Reboot --\n",
    "<3>2025-02-03T10:00:00.5+01:00 n001 kernel: XFS (dm-0): Corruption detected\n",
    "[  12.5] NVRM: The NVIDIA GPU 0000:3b:00.0\n"
    "               NVRM: (PCI ID: 10de:2330) installed in this system has\n"
    "               NVRM: fallen off the bus and is not responding to commands.\n",
    "[  13.0] nvidia-nvswitch0: SXid (PCI:0000:05:00.0): 12028, Non-fatal, Link 32\n"
    "[  14.0] INFO: task python3:4242 blocked for more than 120 seconds.\n",
    f'{{"MESSAGE":"{_XID}","_TRANSPORT":"kernel","_HOSTNAME":"n001","_BOOT_ID":"b1",'
    '"__REALTIME_TIMESTAMP":"1738576800000000"}\n{"MESSAGE":[78,86]}\n',
)

SLURM = (
    "n001|idle+drain*|gpu:h100:8(S:0-1)|gpu:h100:2(IDX:0,3)|train*|2025-02-03T10:00:00|bad GPU|\n",
    "7|7|0-9:2,15%4|llm|u1|lab|train|PENDING|Resources||2-4|cpu=2,gres/gpu=8|N/A|gres/gpu:4|"
    "1738576800|1738576800|N/A|\n",
    "8|7_1|llm|u1|lab|train|CANCELLED by 1000|n[001-002]|gres/gpu:h100=8|1738576800|1738576800|"
    "1738576900|Unknown|0:9|\n",
    "8|7|1|RUNNING|1|1|\n",
    "NodeName=n001 Arch=x86_64\n   State=MIXED+DRAIN ThreadsPerCore=1\n"
    "   BootTime=2025-02-03T10:00:00\n   Reason=bad GPU [root@1738576800]\n    and more\n",
)

HOSTLIST = ("n[001-004,07],login1", "r[1-2]n[08-11].example gpu-3")

CONFIG = (
    """\
receivers:
  kmsg: {}
  nvml: &often {interval: 10s}
  infiniband: {<<: *often}
processors: {xid: {}, classify: {}}
exporters:
  otlphttp: {endpoint: "${env:FUZZ_UNSET:-http://127.0.0.1:4318}"}
service:
  pipelines:
    main: {receivers: [kmsg, nvml], processors: [xid, classify], exporters: [otlphttp]}
""",
    """\
listen: 127.0.0.1:9470
database: sqlite:////nonexistent/actuator.db
tokens: [{name: ops, role: operator, token: an-example-token}]
clusters:
  research:
    scheduler: {type: none, nodes: "n[1-4]"}
    validate: {type: agent, settle: 2m}
    policy:
      mode: shadow
      auto_approve: [{action: reboot, xid: [95, 119]}]
      limits: {concurrent: 2, unavailable: 5%}
      breaker: {nodes: 10%, window: 1h30m}
""",
    """\
checks:
  - {type: gpu, expected_gpus: 8, timeout: 30s}
  - {type: nccl, command: [all_reduce_perf], min_bandwidth: 200.5}
  - {type: command, name: scratch, command: [mountpoint, /scratch]}
""",
)
