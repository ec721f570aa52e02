"""The exporters against consumers that others wrote."""

import asyncio

import pytest

from gcm_otel.errors import Rejected
from gcm_otel.exporters.prometheus.names import metric_name
from gcm_otel.node import NodeIdentity
from gcm_otel.otlp.http import HttpClient
from tests.exporters.samples import alert, exporter, fault, gpus
from tests.support import backends
from tests.support.harness import build, eventually, free_port, wait_for


def assert_decoded(rotel):
    for text in ("hw.gpu.utilization", "GPU-7", "1234.5", "fallen off the bus", "FALLEN_OFF"):
        wait_for(lambda text=text: text in rotel.output(), 10)
    assert "boot-1:7" in rotel.output()
    assert "n001" in rotel.output()


@pytest.mark.parametrize("compression", ["gzip", "none"])
@pytest.mark.parametrize("name", ["otlphttp", "otlp"])
async def test_rotel_decodes_metrics_and_logs(tmp_path, name, compression):
    with backends.rotel(tmp_path) as rotel:
        endpoint = rotel.http_url if name == "otlphttp" else rotel.grpc_endpoint
        async with exporter(name, endpoint=endpoint, compression=compression) as otlp:
            await otlp.export_metrics(gpus())
            await otlp.export_events([fault(), alert()])
        assert_decoded(rotel)


async def test_rotel_decodes_the_file_exporters_lines_as_otlp_json(tmp_path):
    async with exporter("file", path=tmp_path / "out.jsonl") as file:
        await file.export_metrics(gpus())
        # Rotel's JSON reader, unlike its protobuf one, refuses OTLP's empty values.
        filled = alert(evidence={"xids": [{"mnemonic": "FALLEN_OFF"}]}, job={"gcm.job.id": "7"})
        await file.export_events([fault(), filled])
    client = HttpClient({}, None, compress=False)
    with backends.rotel(tmp_path) as rotel:
        for line in (tmp_path / "out.jsonl").read_bytes().splitlines():
            signal = "logs" if line.startswith(b'{"resourceLogs"') else "metrics"
            response = await client.post(f"{rotel.http_url}/v1/{signal}", line, "application/json")
            assert response.ok, response.complaint()
        await client.close()
        assert_decoded(rotel)


async def test_every_gpu_of_every_node_is_a_distinct_series_in_victoria_metrics(tmp_path):
    with backends.victoria_metrics(tmp_path) as backend:
        for node in ("n001", "n002"):
            settings = {"endpoint": backend.otlp_url}
            otlp = build("exporter", "otlphttp", settings, node=NodeIdentity(node))
            await otlp.export_metrics(gpus())
            with pytest.raises(Rejected, match="/v1/logs answered 400"):
                await otlp.export_events([fault()])
            await otlp.close()
        wait_for(lambda: len(backend.query('{hw_type="gpu"}')) == 80)
        rows = backend.query("hw_temperature_celsius")
        assert {(row["host_name"], row["hw_id"]): value for row, value in rows} == {
            (node, f"GPU-{index}"): 40 + index for node in ("n001", "n002") for index in range(8)
        }
        pushed = {row["__name__"] for row, _ in backend.query('{hw_type="gpu"}')}
        assert pushed == {metric_name(series.metric) for series in gpus().series}


async def test_prometheus_scrapes_every_gpu_and_reads_odd_labels_back(tmp_path):
    address, odd = f"127.0.0.1:{free_port()}", 'a"b\\c\nd{é}'
    batch = gpus()
    batch.series[0].attributes["gcm.job.name"] = odd
    async with exporter("prometheus", listen=address) as page:
        await page.export_metrics(batch)
        serving = asyncio.create_task(page.run())
        with backends.prometheus(tmp_path, [address]) as backend:
            join = "hw_temperature_celsius * on (job, instance) group_left (host_id) target_info"
            rows = await eventually(lambda: backend.query(join))
        serving.cancel()
        await asyncio.wait([serving])
    assert sorted(value for _, value in rows) == list(range(40, 48))
    assert {(row["job"], row["instance"], row["host_id"]) for row, _ in rows} == {
        ("research/gcm-otel", "n001", "machine-1")
    }
    assert {row.get("gcm_job_name") for row, _ in rows} == {None, odd}
