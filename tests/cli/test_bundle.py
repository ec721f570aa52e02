"""From a GPU's points, through heartbeats, to the evidence for an RMA."""

import time

from gcm_otel.events import Alert, GpuFacts, Health, Heartbeat
from gcm_otel.exporters import actuator as exporter_module
from gcm_otel.gpu.inventory import Gpu
from gcm_otel.gpu.points import GpuPoints
from gcm_otel.gpu.reading import GpuReading
from gcm_otel.health import HealthBoard
from gcm_otel.signals import Batch
from tests.support.actuator import agent_request, token
from tests.support.harness import build

PCI = "0000:9b:00"


async def test_gpus_are_told_only_now_and_then(start, monkeypatch):
    api, health = start(), [Health.HEALTHY]
    monkeypatch.setattr(HealthBoard, "health", lambda *_: health[0])
    exporter = build("exporter", "actuator", {"endpoint": api.url, "token": token("agent")})
    sent, post = [], exporter._post
    exporter._post = lambda events: sent.append(events[0]) or post(events)

    async def tells(serial="S1", **reading):
        batch, gpu = Batch("nvml"), Gpu(pci=PCI, uuid="GPU-a", serial=serial)
        GpuPoints().record(batch, GpuReading(index=0, gpu=gpu, **{"state": "ok", **reading}))
        await exporter.export_metrics(batch)
        await exporter.once()
        return "gcm.gpus" in sent[-1].attributes

    assert [await tells(ecc_corrected=count) for count in (1, 1, 2)] == [True, False, False]
    monkeypatch.setattr(exporter_module, "COUNTERS_SECONDS", 0)
    assert [await tells(ecc_corrected=3) for _ in range(2)] == [True, False]
    health[0] = Health.REPAIR_NEEDED
    assert [await tells(None, state="failed") for _ in range(2)] == [True, False]
    monkeypatch.setattr(exporter_module, "GPUS_SECONDS", 0)
    assert await tells(None, state="failed")
    await exporter.close()
    [gpu] = api.get("/v1/clusters/research/nodes/n001/bundle")["gpus"]
    assert (gpu["serial"], gpu["state"], gpu["counters"]) == ("S1", "failed", {"ecc_corrected": 3})


def test_a_machine_keeps_its_own_gpus_and_faults_after_its_node_has_left(start, cli):
    api = start()

    def beat(boot, machine, *gpus):
        told = Heartbeat(
            node="n001", boot_id=boot, hardware_id=machine, health="healthy", gpus=list(gpus)
        )
        assert api.report(told.event("", time.time_ns()))[0] == 200

    other = GpuFacts(pci="0000:19:00", uuid="GPU-b", serial="S2", state="ok")
    beat("boot-1", "old", other, GpuFacts(pci=PCI, uuid="GPU-a", serial="S1", state="ok"))
    fields = {"alert": "GpuXid", "node": "n001", "class_": "actionable", "degraded": True}
    fields |= {"summary": "s", "description": "d", "id": "a1", "route": "repair", "xid": 79}
    alert = Alert(**fields, pci=PCI, boot_id="boot-1", opened_ns=1, updated_ns=1)
    api.report(*(p.event("", time.time_ns()) for p in (alert, agent_request(hardware_id="old"))))
    beat("boot-2", "old", other)  # The GPU did not come back.
    assert len(cli.json("repairs", "bundle", "--machine", "old")) == 1
    beat("boot-3", "new", GpuFacts(pci=PCI, uuid="GPU-c", serial="S3"))

    [old] = cli.json("repairs", "bundle", api.repairs()[0]["id"])
    assert [(g["serial"], g["state"]) for g in old["gpus"]] == [("S2", "ok"), ("S1", "absent")]
    assert [(xid["code"], xid["serial"]) for xid in old["xids"]] == [(79, "S1")]
    assert len(old["repairs"]) == 1
    [new] = cli.json("repairs", "bundle", "n001")
    assert ([g["serial"] for g in new["gpus"]], new["xids"], new["repairs"]) == (["S3"], [], [])
    assert "Incomplete: no agent" in cli("repairs", "bundle", "n002")
    assert "no node is on" in cli.refused("repairs", "bundle", "--machine", "absent")
