"""Reads what nccl-tests print, in the layouts with `#wrong` and with `error`."""

import math
import re
from dataclasses import dataclass

from gcm_otel.errors import ComponentError

_NUMBER = r"\d{1,20}(?:\.\d+)?(?:e[-+]?\d{1,2})?"
_RANK_LABEL = re.compile(
    r"^(?: *\d+: |\[\d+,\d+\]<stdout>: ?)", re.M
)  # srun -l, mpirun --tag-output
_HALF = rf"\s+{_NUMBER}\s+{_NUMBER}\s+({_NUMBER})\s+(N/A|{_NUMBER})"
_ROW = re.compile(rf"\s*\d+\s+\d+\s+[a-z]\w*(?:\s+[a-z]+)?(?:\s+-?\d+)?{_HALF}{_HALF}(?:\s|$)")
_BOUNDS = re.compile(r"# Out of bounds values *: *(\d{1,20}) (OK|FAILED)")
# Without the line's end, the number itself may have been cut.
_AVERAGE = re.compile(rf"# Avg bus bandwidth *: *({_NUMBER})\s")
_HOST = re.compile(r"^# +Rank +\d+ .*?\bon +(\S+) device", re.M)
_COMPLAINT = re.compile(r"NCCL WARN|Test (?:NCCL|CUDA) failure")


@dataclass(frozen=True, slots=True)
class NcclRun:
    """Bandwidths are bus bandwidths in GB/s, and `None` where wrong values ended the run."""

    peak: float | None
    """The best of any message size. Unlike the average, it does not depend on the smallest."""
    average: float | None
    wrong: int
    validated: bool
    """Whether values were compared at all."""
    ranks: int
    hosts: tuple[str, ...]


def read_nccl(output: str) -> NcclRun:
    """Of several runs, the slowest counts. Raises `ComponentError` if one is incomplete."""
    text = _RANK_LABEL.sub("", output)
    peaks: list[float] = []
    averages: list[float] = []
    bandwidths: list[float] = []
    wrong = bounds = started = 0
    validated = counts_wrong = False
    for line in text.splitlines(keepends=True):
        if row := _ROW.match(line):
            bandwidths += [float(row[1]), float(row[3])]
            checked = [float(cell) for cell in (row[2], row[4]) if cell != "N/A"]
            validated |= bool(checked)
            if counts_wrong:  # The older column is a rounding error, which need not be zero.
                wrong += math.ceil(sum(checked))
        elif "busbw" in line:
            counts_wrong = "#wrong" in line
        elif line.startswith("# nThread"):
            started += 1
        elif found := _BOUNDS.search(line):
            bounds += max(int(found[1]), found[2] == "FAILED")
        elif (found := _AVERAGE.search(line)) and bandwidths:
            peaks.append(max(bandwidths))
            averages.append(float(found[1]))
            bandwidths = []
    wrong = wrong or bounds
    if not wrong and (bandwidths or len(peaks) < max(started, 1)):
        began = started or bandwidths
        problem = "the output ends before the summary" if began else "nccl-tests did not start"
        raise ComponentError(f"{problem}: {_cause(text, bool(began))}")
    hosts = _HOST.findall(text)
    return NcclRun(
        peak=min(peaks, default=None),
        average=min(averages, default=None),
        wrong=wrong,
        validated=validated,
        ranks=len(hosts) // max(started, 1),
        hosts=tuple(dict.fromkeys(hosts)),
    )


def _cause(text: str, began: bool) -> str:
    lines = [line for line in text.splitlines() if line.strip("-# \t")]
    told = [line for line in lines if _COMPLAINT.search(line)] or (lines[-1:] if began else lines)
    return " ".join(" ".join(told[:2]).split())[:300] or "nothing was printed"
