"""`python -m benchmarks [NAME...]` calls `measure()` of each `bench_NAME` module."""

import importlib
import sys
from pathlib import Path

names = sys.argv[1:] or sorted(
    path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*.py")
)
print("| Work | gcm-otel | Baseline | Ratio | Target | Met |\n|---|---|---|---|---|---|")
for name in names:
    for row in importlib.import_module(f"benchmarks.bench_{name}").measure():
        cells = (row.work, row.ours, row.baseline, row.ratio, row.target)
        verdict = ("yes" if row.met else "no") if row.target else ""
        print("|", " | ".join([*cells, verdict]), "|", flush=True)
