"""Faults of every kind against real processes, judged by records that the product did not keep."""

import contextlib
import json
import os
import time
from collections import Counter

import pytest

from tests.campaign.faults import inject
from tests.campaign.fleet import Fleet, Node
from tests.campaign.network import Backend
from tests.support.fake_nvml import users
from tests.support.harness import listening, wait_for
from tests.support.postgres import Postgres

FAULTS = int(os.environ.get("CAMPAIGN_FAULTS", "40"))
SEED = int(os.environ.get("CAMPAIGN_SEED", "1"))
AGENTS = int(os.environ.get("CAMPAIGN_AGENTS", "3"))
SPARE = "n100"


@pytest.fixture(params=["sqlite", "postgres"])
def fleet(request, tmp_path):
    with Fleet() as fleet:
        # Not the shared server, since this one is stopped again and again.
        postgres = Postgres() if request.param == "postgres" else None
        if postgres:
            fleet.callback(postgres.remove)
        fleet.start(tmp_path, AGENTS, postgres)
        yield fleet


def requests(fleet):
    """How many requests the actuator has taken into a repair, by node and PCI address."""
    query = """SELECT r.node, a.body FROM requests r JOIN alerts a
        ON a.id = r.alert_id AND a.node = r.node WHERE r.repair_id IS NOT NULL"""
    return Counter((node, json.loads(alert)["pci"]) for node, alert in fleet.rows(query))


def actions(fleet):
    """From the action's own files: its runs by repair, and by the fault that they were for."""
    by_repair, by_fault = Counter(), Counter()
    for file in fleet.actions.iterdir():
        by_repair[file.stem] += 1
        with contextlib.suppress(json.JSONDecodeError):  # The actuator died as it told them.
            repair = json.loads(file.read_text())
            by_fault.update((repair["node"], f["evidence"].get("pci")) for f in repair["faults"])
    return by_repair, by_fault


def doubled(counts):
    return {key: count for key, count in counts.items() if count > 1}


@pytest.mark.timeout(240 + FAULTS)
def test_no_request_is_lost_and_no_action_runs_twice(fleet):
    began = time.monotonic()
    met = inject(fleet, FAULTS, SEED)
    print(f"\nseed {SEED}: {met.total()} faults in {time.monotonic() - began:.0f} s")
    print("\n".join(f"{count:6} {kind}" for kind, count in sorted(met.items())))
    logged = Counter((node.name, pci) for node in fleet.nodes for pci in node.faults)

    with contextlib.suppress(AssertionError):  # The comparison below says what is missing.
        wait_for(lambda: logged <= requests(fleet), 60)
    assert logged - requests(fleet) == Counter(), "these were lost"

    wait_for(lambda: listening(fleet.port))
    status, probe = fleet.api.request(SPARE)
    assert status == 201, probe
    wait_for(lambda: fleet.api.get(f"/v1/repairs/{probe['id']}")["state"] == "done", 40)

    by_repair, by_fault = actions(fleet)
    states = Counter(state for (state,) in fleet.rows("SELECT state FROM repairs"))
    print(f"{logged.total()} Xids, {by_repair.total()} actions, repairs: {dict(states)}")
    assert (doubled(by_repair), doubled(by_fault)) == ({}, {})
    assert by_fault.keys() - {(SPARE, None)} <= logged.keys()
    assert requests(fleet) - logged == Counter(), "these were asked for twice"

    assert [node.exits for node in fleet.nodes] == [[]] * AGENTS
    assert [end for end in fleet.actuator.exits if "database" not in end] == []
    assert "Connection lost" not in fleet.actuator.log.read_text(errors="replace")
    for node in fleet.nodes:  # No killed agent has left its child behind.
        assert len(set(users(node.nvml)) - {os.getpid()}) <= 1


def test_every_point_that_a_long_outage_costs_is_counted(tmp_path):
    def dropped():
        """The agent's last word on each reason."""
        about = {("gcm.component", "exporter:otlphttp"), ("gcm.signal", "metrics")}
        return {
            dict(labels)["gcm.reason"]: value
            for (name, labels, _), value in witness.points.copy().items()
            if name == "gcm.exporter.dropped" and about <= labels
        }

    with Backend(keep=True) as backend, Backend(keep=True) as witness:
        exporters = {
            "otlphttp": {"endpoint": backend.url, "logs": False, "max_queued_scrapes": 8},
            "otlphttp/witness": {"endpoint": witness.url, "logs": False},
        }
        with Node(tmp_path / "n001", exporters):
            assert backend.spoil("partial", patience=30)
            backend.down = True
            wait_for(lambda: dropped().get("queue_full", 0) > 200)
            backend.down, back = False, time.time_ns()
            wait_for(lambda: any(at > back + 10**9 for *_, at in backend.points.copy()))
    lost = witness.points.keys() - backend.points.keys()
    assert dropped() == {"queue_full": len(lost) - 1, "rejected": 1}
