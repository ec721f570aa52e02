"""`gcm-otel replay` as a whole process, from log files, against the time that they cover."""

import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

from benchmarks.harness import Row

NODES, DAYS, FAULTS_A_DAY = 512, 30, 5
STORM_LINES, STORM_SECONDS = 1000, 600
APPLICATION_XIDS_A_DAY = 50
START = 1_750_000_000
POLICY = "mode: automatic\nauto_approve: [{action: reboot}]\n"
FAULTS = (
    "79, GPU has fallen off the bus.",
    "119, Timeout after 6s of waiting for RPC response from GPU4 GSP!",
    "95, Uncontained: FBHUB. RST: Yes, D-RST: No",
    "64, Row Remapper Error: (0x0000000000000001) - Attempting to remap failed",
)


def write_logs(folder: Path) -> tuple[list[str], int]:
    """A file for each node. Returns their names, and how many lines they have."""
    chance, span = random.Random(0), DAYS * 86400
    banner = "Linux version 6.8.0 (build@host) (gcc 13) #1 SMP"
    xid = "NVRM: Xid (PCI:0000:3b:00): "
    logs = [[(0.0, banner)] for _ in range(NODES)]
    for number in range(DAYS * FAULTS_A_DAY):
        # A fifth of the faults are on three bad nodes, which climb the ladder.
        log = logs[chance.randrange(NODES if number % 5 else 3)]
        at, fault = chance.uniform(0, span), chance.choice(FAULTS)
        for line in range(STORM_LINES):
            text = f"45, pid={line}, name=python3, Ch 0000000a" if line % 4 else fault
            log.append((at + line * STORM_SECONDS / STORM_LINES, xid + text))
        log.append((at + 3 * 3600, banner))
    for pid in range(DAYS * APPLICATION_XIDS_A_DAY):
        text = f"{xid}43, pid={pid}, name=python3, Ch 00000008"
        chance.choice(logs).append((chance.uniform(0, span), text))
    for node, log in enumerate(logs):
        (folder / f"n{node}.log").write_text(
            "".join(
                f"{datetime.fromtimestamp(START + at, UTC).isoformat()} n{node} kernel: {text}\n"
                for at, text in sorted(log)
            )
        )
    return [str(folder / f"n{node}.log") for node in range(NODES)], sum(map(len, logs))


def measure() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        logs, lines = write_logs(Path(folder))
        policy = Path(folder, "policy.yaml")
        policy.write_text(POLICY)
        command = [sys.executable, "-m", "gcm_otel", "replay", "--format", "json"]
        started = time.perf_counter()
        report = json.loads(subprocess.check_output([*command, "-c", str(policy), *logs]))
        seconds = time.perf_counter() - started
    repairs = report["policies"][0]["figures"]["repairs"]
    if not 0.9 <= repairs / (DAYS * FAULTS_A_DAY) <= 1:
        raise RuntimeError(f"{DAYS * FAULTS_A_DAY} faults caused {repairs} repairs")
    ratio = DAYS * 86400 / seconds
    yield Row(
        f"Replay {NODES * 8:,} GPUs: {lines:,} messages, {repairs} repairs",
        f"{seconds:.1f} s",
        f"real time {DAYS} days",
        f"{ratio:,.0f}x",
        "at least 100,000x",
        ratio >= 100_000,
    )
