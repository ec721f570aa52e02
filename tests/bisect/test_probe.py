"""The default probe, on real PyTorch over gloo."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import pytest

from gcm_otel.bisect import probe
from gcm_otel.bisect.figures import read_output
from tests.support.harness import free_port

SMALL = ["--device", "cpu", "--matrix", "64", "--megabytes", "0.1", "--iterations", "2"]


def test_two_ranks_meet_and_one_prints_the_figures():
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    ways = [
        (["-m", probe.__name__], {"RANK": "0", "WORLD_SIZE": "2"}),
        (["-c", Path(probe.__file__).read_text()], {"SLURM_PROCID": "1", "SLURM_NTASKS": "2"}),
    ]
    ranks = [
        subprocess.Popen(
            [sys.executable, *way, *SMALL, "--peak-tflops", "2", "--timeout", "60"],
            env={**os.environ, **meeting, **place, "GLOO_SOCKET_IFNAME": "lo"},
            stdout=subprocess.PIPE,
            text=True,
        )
        for way, place in ways
    ]
    first, second = (rank.communicate(timeout=120)[0] for rank in ranks)
    assert [rank.returncode for rank in ranks] == [0, 0]
    figures = read_output(first).figures
    assert figures.bandwidth_gbps > 0
    assert figures.mfu == pytest.approx(figures.tflops / 2)
    assert "GCM_RESULT" not in second


def test_one_rank_claims_no_bandwidth_or_mfu_and_a_wrong_product_fails(monkeypatch, capsys):
    import torch

    options = argparse.Namespace(iterations=1, matrix=32, peak_tflops=None)
    probe.measure(options, probe.Place(0, 1, 0), on_gpu=False)
    figures = read_output(capsys.readouterr().out).figures
    assert (figures.bandwidth_gbps, figures.mfu, figures.tflops > 0) == (None, None, True)
    matmul = torch.matmul
    monkeypatch.setattr(torch, "matmul", lambda *a, out: matmul(*a, out=out)[3, 5].add_(1))
    with pytest.raises(SystemExit, match="matrix product gave wrong values"):
        probe.measure(options, probe.Place(0, 1, 0), on_gpu=False)
