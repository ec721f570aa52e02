"""dcgm-exporter's default metrics, each as a weighted sum of ours."""

from collections.abc import Mapping
from dataclasses import dataclass

from gcm_otel import conventions as hw
from gcm_otel.gpu import metrics as gpu
from gcm_otel.signals import Metric

PERCENT, MILLI, MEGA, MEBI = 100.0, 1e3, 1e-6, 2.0**-20

Source = tuple[Metric, *tuple[str, ...]]
"""One of our metrics, and the values of its own labels."""


@dataclass(frozen=True, slots=True, eq=False)
class Field:
    name: str
    help: str
    terms: Mapping[Source, float]
    """A device that lacks any of them has no sample."""
    kind: str = "gauge"
    decimals: int = 0


XID = Field("DCGM_FI_DEV_XID_ERRORS", "The Xid of the GPU's latest open alert, or 0.", {})
_USED, _FREE = "Memory in use, in MiB.", "Memory that can be allocated, in MiB."

FIELDS = (
    Field("DCGM_FI_DEV_SM_CLOCK", "SM clock, in MHz.", {(gpu.CLOCK, "sm"): MEGA}),
    Field("DCGM_FI_DEV_MEM_CLOCK", "Memory clock, in MHz.", {(gpu.CLOCK, "memory"): MEGA}),
    Field("DCGM_FI_DEV_MEMORY_TEMP", "Memory sensor, in C.", {(hw.HW_TEMPERATURE, "memory"): 1}),
    Field("DCGM_FI_DEV_GPU_TEMP", "GPU sensor, in C.", {(hw.HW_TEMPERATURE, "gpu"): 1}),
    Field("DCGM_FI_DEV_POWER_USAGE", "Power, in W.", {(hw.HW_POWER,): 1}, decimals=6),
    Field(
        "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION",
        "Energy used since the driver loaded, in mJ.",
        {(hw.HW_ENERGY,): MILLI},
        "counter",
    ),
    Field(
        "DCGM_FI_DEV_PCIE_REPLAY_COUNTER",
        "PCIe replays.",
        {(hw.HW_ERRORS, "pcie_replay"): 1},
        "counter",
    ),
    Field("DCGM_FI_DEV_GPU_UTIL", "GPU busy, in %.", {(gpu.UTILIZATION, "general"): PERCENT}),
    Field("DCGM_FI_DEV_MEM_COPY_UTIL", "Memory busy, in %.", {(gpu.MEMORY_ACTIVITY,): PERCENT}),
    Field("DCGM_FI_DEV_ENC_UTIL", "Encoder busy, in %.", {(gpu.UTILIZATION, "encoder"): PERCENT}),
    Field("DCGM_FI_DEV_DEC_UTIL", "Decoder busy, in %.", {(gpu.UTILIZATION, "decoder"): PERCENT}),
    Field("DCGM_FI_DEV_FB_USED", _USED, {(gpu.MEMORY_USAGE,): MEBI}),
    Field("DCGM_FI_DEV_FB_USED", _USED, {(gpu.MIG_MEMORY_USAGE,): MEBI}),
    Field("DCGM_FI_DEV_FB_FREE", _FREE, {(gpu.MEMORY_FREE,): MEBI}),
    Field(
        "DCGM_FI_DEV_FB_FREE",
        _FREE,
        {(gpu.MIG_MEMORY_LIMIT,): MEBI, (gpu.MIG_MEMORY_USAGE,): -MEBI},
    ),
    Field(
        "DCGM_FI_DEV_FB_RESERVED",
        "Memory that the driver keeps, in MiB.",
        {(gpu.MEMORY_LIMIT,): MEBI, (gpu.MEMORY_USAGE,): -MEBI, (gpu.MEMORY_FREE,): -MEBI},
    ),
    Field(
        "DCGM_FI_DEV_UNCORRECTABLE_REMAPPED_ROWS",
        "Rows remapped after uncorrected errors.",
        {(gpu.REMAPPED_ROWS, "ecc_uncorrected"): 1},
        "counter",
    ),
    Field(
        "DCGM_FI_DEV_CORRECTABLE_REMAPPED_ROWS",
        "Rows remapped after corrected errors.",
        {(gpu.REMAPPED_ROWS, "ecc_corrected"): 1},
        "counter",
    ),
    Field("DCGM_FI_DEV_ROW_REMAP_FAILURE", "1 if a row remap failed.", {(gpu.REMAP_FAILED,): 1}),
    *(
        Field(name, f"Active share of time: {unit}.", {(gpu.ACTIVITY, unit): 1}, decimals=6)
        for name, unit in {
            "DCGM_FI_PROF_GR_ENGINE_ACTIVE": "graphics",
            "DCGM_FI_PROF_PIPE_TENSOR_ACTIVE": "tensor",
            "DCGM_FI_PROF_DRAM_ACTIVE": "dram",
        }.items()
    ),
    Field("DCGM_FI_PROF_PCIE_TX_BYTES", "Sent, in B/s.", {(gpu.PCIE_THROUGHPUT, "transmit"): 1}),
    Field("DCGM_FI_PROF_PCIE_RX_BYTES", "Received, in B/s.", {(gpu.PCIE_THROUGHPUT, "receive"): 1}),
)

WORKLOAD_LABELS = {
    "hpc_job": hw.JOB_ID,
    "namespace": hw.K8S_NAMESPACE,
    "pod": hw.K8S_POD,
    "container": hw.K8S_CONTAINER,
}
