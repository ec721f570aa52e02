# The default rules of the classify processor. docs/rules.md explains the language, and how a site
# changes these without copying them.
#
# A wrong repair is the worst outcome, so a rule has an action only where the signal leaves little
# doubt. Where equally grave signals share an incident, the earlier rule names the alert.
#
# The kinds of incident:
#   reset          a GPU needs a reset           memory       an uncorrectable memory error
#   lost           a GPU is off the bus          suspect      an Xid for a person to look at
#   application    a job's own error             nvlink       a GPU's links
#   rail           an InfiniBand port            filesystem   a block device
#   node           every GPU reports it, so it joins the incident of the GPU at fault

rules:
  # ---- The kernel log ----

  GpuXid:
    event: gcm.kernel.fault
    where: {gcm.kind: xid}
    codes: xids
    summary: The GPU driver reported an Xid error
    description: "GPU {pci} reported Xid {code} ({mnemonic}): {meaning}"
    evidence:
      meaning: gcm.meaning
      advice: gcm.advice
      detail: gcm.detail
      pid: gcm.pid
      process: gcm.process
      gpu_instance: gcm.gpu_instance
      mig_uuids: gcm.mig.uuids
    # An Xid that is unknown, or that NVIDIA says to investigate, degrades the node and no more.
    incident: [suspect]
    cases:
      # The driver's clean-up (45) and its advice (154) follow faults of any kind.
      - where: {gcm.code: 45}
        companion: true
        incident: [reset, lost, memory, nvlink, suspect, application]
      - where: {gcm.code: 154, gcm.advice: RESTART_BM}
        incident: [reset, lost, memory, nvlink, suspect, node]
      - where: {gcm.code: 154}
        companion: true
        incident: [reset, lost, memory, nvlink, suspect]
      # A remap that failed leaves bad memory in use, and no reboot mends it.
      - where: {gcm.code: 64}
        action: migrate
      # What the driver did about a memory error, and where the error was.
      - where: {gcm.code: [63, 64, 94, 171, 172]}
        companion: true
        incident: [memory]
      - where: {gcm.code: [48, 95, 140]}
        incident: [reset, memory]
      - where: {gcm.code: [79, 119, 120]}
        incident: [reset, lost]
      - where: {gcm.code: [74, 144, 145, 146, 147, 148, 149, 150], gcm.impact: reset}
        incident: [reset, nvlink]
      - where: {gcm.impact: reset}
        action: reboot
        incident: [reset]
      - where: {gcm.impact: [application, harmless]}
        degraded: false
        incident: [application]

  NvSwitchSxid:
    event: gcm.kernel.fault
    where: {gcm.kind: sxid}
    codes: sxids
    summary: The NVSwitch driver reported an SXid error
    description: "NVSwitch {pci} reported SXid {code}: {meaning}"
    evidence: {meaning: gcm.meaning, advice: gcm.advice, detail: gcm.detail}
    cases:
      - {where: {gcm.impact: reset}, action: reboot}
      - {where: {gcm.impact: [application, harmless]}, degraded: false}

  GpuOffBus:
    event: gcm.kernel.fault
    where: {gcm.kind: gpu_off_bus}
    action: reboot
    companion: true
    incident: [lost]
    summary: A GPU fell off the bus
    description: GPU {pci} no longer answers on the PCIe bus.

  # The driver tries again at each open, and a wrong driver or firmware fails the same way after a
  # reboot. A GPU that stays unusable shows as lost or missing, and those ask for the repair.
  GpuInitFailed:
    event: gcm.kernel.fault
    where: {gcm.kind: gpu_init_failed}
    companion: true
    incident: [reset, lost]
    summary: The driver could not initialise a GPU
    description: "The driver could not initialise a GPU: {message}"
    evidence: {detail: gcm.detail}

  FilesystemReadOnly:
    event: gcm.kernel.fault
    where: {gcm.kind: fs_readonly}
    action: reprovision
    listed_devices_only: true
    companion: true
    incident: [filesystem]
    summary: A filesystem became read-only
    description: The kernel made the filesystem on {device} read-only after an error.

  XfsShutdown:
    event: gcm.kernel.fault
    where: {gcm.kind: xfs_shutdown}
    action: reprovision
    listed_devices_only: true
    companion: true
    incident: [filesystem]
    summary: An XFS filesystem shut down
    description: XFS shut down the filesystem on {device} after an error.

  FilesystemError:
    event: gcm.kernel.fault
    where: {gcm.kind: fs_error}
    companion: true
    incident: [filesystem]
    summary: A filesystem reported an error
    description: "The filesystem on {device} reported an error: {message}"

  # Slow shared storage blocks tasks on healthy nodes. The kernel repeats the message every two
  # minutes by default, so a quarter of an hour without one means that it has passed.
  HungTask:
    event: gcm.kernel.fault
    where: {gcm.kind: hung_task}
    quiet: 15m
    summary: A task is blocked in the kernel
    description: "A task is stuck in the kernel: {message}"
    evidence: {pid: gcm.pid, process: gcm.process}

  PcieError:
    event: gcm.kernel.fault
    where: {gcm.kind: pcie_aer}
    companion: true
    incident: [lost]
    summary: A PCIe device reported an uncorrectable error
    description: "PCIe device {pci} reported an uncorrectable error: {message}"

  MachineCheck:
    event: gcm.kernel.fault
    where: {gcm.kind: mce}
    summary: The CPU reported a machine check
    description: "The CPU reported a hardware error: {message}"

  NetworkAdapterError:
    event: gcm.kernel.fault
    where: {gcm.kind: mlx5}
    summary: A network adapter reported an error
    description: "The mlx5 adapter {device} reported an error: {message}"

  # ---- GPU metrics ----

  GpuLost:
    metric: hw.status
    where: {hw.type: gpu, hw.state: failed}
    above: 0
    action: reboot
    companion: true
    incident: [reset, lost, memory, nvlink]
    summary: A GPU is lost or needs a reset
    description: The driver says that GPU {pci} is lost or needs a reset.

  # The receiver's own deadline has passed by the time that this is 1. Three readings in a row
  # tell a hang from a call that was only very slow.
  GpuHung:
    metric: hw.status
    where: {hw.type: gpu, hw.state: hung}
    above: 0
    confirm: 3
    action: reboot
    companion: true
    incident: [reset, lost, memory, nvlink]
    summary: A GPU does not answer
    description: A query to GPU {pci} never returned.

  GpuDriverHung:
    metric: gcm.gpu.driver.hung
    above: 0
    confirm: 3
    action: reboot
    companion: true
    incident: [reset, lost]
    summary: The GPU driver does not answer
    description: A call into the GPU driver never returned.

  GpuMissing:
    metric: gcm.gpu.missing
    above: 0
    boot_grace: true
    action: reboot
    companion: true
    incident: [lost]
    summary: A GPU is missing
    description: The driver lists {value} fewer GPUs than expected.
    evidence:
      visible: {metric: gcm.gpu.visible}

  GpuRowRemapFailed:
    metric: gcm.gpu.remap.failed
    above: 0
    action: migrate
    companion: true
    incident: [memory]
    summary: A GPU could not remap a bad memory row
    description: GPU {pci} could not remap a bad memory row, and needs replacing.

  # The driver zeroes this count when it loads, so the first reading counts too.
  GpuDoubleBitEcc:
    metric: hw.errors
    where: {hw.type: gpu, error.type: ecc_uncorrected}
    above: 0
    action: reboot
    companion: true
    incident: [memory]
    summary: A GPU had an uncorrectable memory error
    description: "Uncorrectable ECC errors on GPU {pci} since the driver loaded: {value}."

  GpuRowRemapPending:
    metric: gcm.gpu.remap.pending
    above: 0
    action: reboot
    companion: true
    incident: [memory]
    summary: A GPU needs a reset to remap a memory row
    description: GPU {pci} has a bad memory row, which stays in use until a reset.

  GpuPageRetirementPending:
    metric: gcm.gpu.retired.pending
    above: 0
    action: reboot
    companion: true
    incident: [memory]
    summary: A GPU needs a reset to retire a memory page
    description: GPU {pci} has a bad memory page, which stays in use until a reset.

  # 2 reboot, 7 system reboot.
  GpuRebootRequired:
    metric: gcm.gpu.recovery_action
    equals: [2, 7]
    action: reboot
    companion: true
    incident: [reset, lost, memory, nvlink, suspect, node]
    summary: The driver asks for a reboot
    description: The driver asks for a reboot (recovery action {value} on GPU {pci}).

  # 1 reset, 4 drain and reset, 6 bus reset.
  GpuResetRequired:
    metric: gcm.gpu.recovery_action
    equals: [1, 4, 6]
    action: reboot
    companion: true
    incident: [reset, lost, memory, nvlink, suspect]
    summary: The driver asks for a GPU reset
    description: The driver asks for a reset of GPU {pci} (recovery action {value}).

  # 3 drain peer-to-peer traffic, 5 recover the IMEX domain. Neither asks for a reboot.
  GpuRecoveryPending:
    metric: gcm.gpu.recovery_action
    equals: [3, 5]
    companion: true
    incident: [reset, nvlink, suspect]
    summary: The driver asks for a recovery step on a GPU
    description: The driver asks for recovery action {value} on GPU {pci}.

  # Short spells are normal at the start of a heavy job. Ten minutes at every reading is a cooling
  # fault, and it slows each rank of the job to this GPU's pace.
  GpuThermalSlowdown:
    metric: gcm.gpu.throttled
    where: {gcm.reason: [hw_thermal, sw_thermal]}
    above: 0
    for: 10m
    clear_for: 2m  # Outlasts the pause for a checkpoint.
    action: migrate
    needs_load: true
    summary: A GPU is slowed by heat
    description: GPU {pci} has been slowed by heat for {for} or more, at up to {peak_temperature} C.
    evidence:
      reason: gcm.reason
      peak_temperature: {metric: hw.temperature, where: {hw.sensor_location: gpu}, keep: max}
      peak_memory_temperature:
        {metric: hw.temperature, where: {hw.sensor_location: memory}, keep: max}
      throttle_count:
        {metric: gcm.gpu.throttled, where: {gcm.reason: [hw_thermal, sw_thermal]}, keep: count}

  # The cause is as likely the rack's supply as this machine, so a person decides. A minute lets a
  # switch between feeds pass.
  GpuPowerBrake:
    metric: gcm.gpu.throttled
    where: {gcm.reason: power_brake}
    above: 0
    for: 1m
    clear_for: 2m
    needs_load: true
    summary: A GPU is slowed by the power brake
    description: The power supply has held GPU {pci} back for {for} or more.

  # A sound link replays next to nothing, and retraining gives one burst. More than 8 in every
  # minute for ten minutes is a bad slot, riser or cable.
  GpuPcieReplays:
    metric: hw.errors
    where: {hw.type: gpu, error.type: pcie_replay}
    measure: increase
    window: 1m
    above: 8
    for: 10m
    clear_for: 2m
    action: migrate
    needs_load: true
    summary: A GPU's PCIe link keeps resending
    description: The PCIe link of GPU {pci} has been resending for {for} or more, lately {value} times in {window}.

  # Some GPUs narrow their link to save power, so this goes to a person, and only once it lasts.
  # The generation falls on any idle GPU, and has no rule.
  GpuPcieNarrow:
    metric: gcm.gpu.pcie.width
    relative_to: gcm.gpu.pcie.width.limit
    below: 1
    for: 10m
    boot_grace: true
    summary: A GPU's PCIe link is narrower than it can be
    description: GPU {pci} uses {lanes} of its {possible_lanes} PCIe lanes.
    evidence:
      lanes: {metric: gcm.gpu.pcie.width}
      possible_lanes: {metric: gcm.gpu.pcie.width.limit}

  # The link corrects these itself, and a fatal error comes as an Xid. A hundred in every five
  # minutes for a quarter of an hour is more than a burst, and worth a look.
  GpuNvlinkErrors:
    metric: hw.errors
    where: {hw.type: gpu, error.type: [nvlink_crc, nvlink_replay, nvlink_recovery]}
    measure: increase
    window: 5m
    above: 100
    for: 15m
    boot_grace: true
    needs_load: true
    companion: true
    incident: [nvlink]
    summary: A GPU's NVLinks keep having errors
    description: The NVLinks of GPU {pci} had {value} errors ({type}) in {window}.
    evidence: {type: error.type}

  # The fabric manager, or a switch that other nodes share, is the usual cause: no action.
  GpuFabricUnhealthy:
    metric: gcm.gpu.fabric.state
    where: {gcm.state: [failed, degraded]}
    above: 0
    boot_grace: true
    companion: true
    incident: [nvlink]
    summary: A GPU is not a healthy part of the NVLink fabric
    description: GPU {pci} has the state "{state}" in the NVLink fabric.
    evidence: {state: gcm.state}

  # Ten minutes leaves room for a restart of the fabric manager.
  GpuFabricNotReady:
    metric: gcm.gpu.fabric.state
    where: {gcm.state: registering}
    above: 0
    for: 10m
    boot_grace: true
    summary: A GPU has not joined the NVLink fabric
    description: GPU {pci} has waited {for} or more to join the NVLink fabric. Is the fabric manager running?

  # ---- InfiniBand rails ----

  # A single reading can catch a link that is retraining.
  RailDown:
    metric: gcm.ib.down
    above: 0
    confirm: 2
    boot_grace: true
    action: migrate
    companion: true
    incident: [rail]
    summary: An InfiniBand rail is down
    description: InfiniBand rail {device} is down.

  # Reseating a cable or restarting a switch takes a link down once or twice.
  RailFlapping:
    metric: gcm.ib.link_downs
    measure: increase
    window: 30m
    above: 2
    boot_grace: true
    action: migrate
    companion: true
    incident: [rail]
    summary: An InfiniBand rail is flapping
    description: InfiniBand rail {device} went down {value} times in {window}.

  RailDegraded:
    metric: gcm.ib.degraded
    above: 0
    confirm: 2
    boot_grace: true
    companion: true
    incident: [rail]
    summary: An InfiniBand rail runs below its rate
    description: InfiniBand rail {device} is up, but slower than it should be.

  # ---- Evidence for other alerts ----

  GpuDriverMessage:
    event: gcm.kernel.fault
    where: {gcm.kind: gpu_driver}
    degraded: false
    companion: true
    evidence_only: true
    incident: [reset, lost, memory, nvlink, suspect, application]
    summary: The GPU driver logged details of a fault
