import asyncio
import contextlib
import subprocess
import sys

import grpc
import pytest
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.logs.v1 import logs_service_pb2 as logs
from opentelemetry.proto.collector.logs.v1 import logs_service_pb2_grpc as service

from gcm_otel.errors import Rejected, RetryLater
from tests.exporters.samples import certificates, exporter, fault
from tests.support import backends
from tests.support.harness import REPOSITORY, free_port

RETRIED = {"CANCELLED", "DEADLINE_EXCEEDED", "ABORTED", "OUT_OF_RANGE", "UNAVAILABLE", "DATA_LOSS"}


class Collector(service.LogsServiceServicer):
    def __init__(self):
        self.code, self.trailers, self.partial, self.pause = None, (), None, 0
        self.calls = []

    async def Export(self, request, context):  # noqa: N802
        self.calls.append(dict(context.invocation_metadata()))
        await asyncio.sleep(self.pause)
        if self.code:
            await context.abort(self.code, "no room", self.trailers)
        return logs.ExportLogsServiceResponse(partial_success=self.partial)


@contextlib.asynccontextmanager
async def collector(address, credentials=None):
    server, servicer = grpc.aio.server(), Collector()
    service.add_LogsServiceServicer_to_server(servicer, server)
    if credentials:
        server.add_secure_port(address, credentials)
    else:
        server.add_insecure_port(address)
    await server.start()
    try:
        yield servicer
    finally:
        await server.stop(None)


@pytest.fixture
def address():
    return f"127.0.0.1:{free_port()}"


@pytest.fixture
async def otlp(address):
    settings = {"tls": {"insecure": True}, "headers": {"X-Team": "sre"}}
    async with exporter("otlp", endpoint=address, **settings) as component:
        yield component


async def test_only_the_specified_codes_are_retried(address, otlp):
    async with collector(address) as server:
        for server.code in set(grpc.StatusCode) - {grpc.StatusCode.OK}:
            name = server.code.name
            with pytest.raises(RetryLater if name in RETRIED else Rejected) as raised:
                await otlp.export_events([fault()])
            assert str(raised.value) == f"{address}: {name}: no room"
    assert len(server.calls) == 16


@pytest.mark.parametrize("code", ["RESOURCE_EXHAUSTED", "UNAVAILABLE"])
async def test_retry_info_gives_the_delay(address, otlp, code):
    status = Status()
    status.details.add().Pack(RetryInfo(retry_delay={"seconds": 2, "nanos": 500_000_000}))
    async with collector(address) as server:
        server.code = grpc.StatusCode[code]
        server.trailers = (("grpc-status-details-bin", status.SerializeToString()),)
        with pytest.raises(RetryLater) as raised:
            await otlp.export_events([fault()])
    assert raised.value.after == 2.5


async def test_partial_success_is_counted(address, otlp):
    async with collector(address) as server:
        server.partial = {"rejected_log_records": 1, "error_message": "too long"}
        with pytest.raises(Rejected, match="too long") as raised:
            await otlp.export_events([fault(), fault()])
    assert raised.value.count == 1


async def test_the_first_attempt_after_an_outage_or_a_hang_succeeds(address, otlp):
    with pytest.raises(RetryLater, match="Connection refused"):
        await otlp.export_events([fault()])
    async with collector(address) as server:
        await otlp.export_events([fault()])
        server.pause = 60
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(otlp.export_events([fault()]), 0.2)
        server.pause = 0
        await otlp.export_events([fault()])
    assert server.calls[-1]["x-team"] == "sre"


async def test_mutual_tls_is_the_default_for_a_bare_host(tmp_path, address, monkeypatch):
    pki = certificates(tmp_path / "pki")
    key, chain, authority = ((pki / n).read_bytes() for n in ("server.key", "server.pem", "ca.pem"))
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE", str(pki / "client.pem"))
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_CLIENT_KEY", str(pki / "client.key"))
    credentials = grpc.ssl_server_credentials([(key, chain)], authority, require_client_auth=True)
    async with collector(address, credentials) as server:
        async with exporter("otlp", endpoint=address) as untrusting:
            with pytest.raises(RetryLater, match="CERTIFICATE_VERIFY_FAILED"):
                await untrusting.export_events([fault()])
        async with exporter("otlp", endpoint=address, tls={"ca_file": pki / "ca.pem"}) as otlp:
            await otlp.export_events([fault()])
    assert len(server.calls) == 1


FORKING = """
import asyncio, sys
from tests.exporters.samples import exporter, gpus

async def child():
    # preexec_fn forces a real fork, where Python would otherwise use vfork.
    process = await asyncio.create_subprocess_exec("true", preexec_fn=lambda: None)
    assert await process.wait() == 0

async def main():
    async with exporter("otlp", endpoint=sys.argv[1]) as otlp:
        assert "grpc" not in sys.modules
        for _ in range(20):
            await asyncio.gather(otlp.export_metrics(gpus(1)), child())

asyncio.run(main())
"""


def test_grpc_loads_on_first_use_and_lets_the_agent_start_children(tmp_path):
    with backends.rotel(tmp_path) as rotel:
        command = [sys.executable, "-c", FORKING, rotel.grpc_endpoint]
        result = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stderr) == (0, "")
