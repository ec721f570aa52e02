"""A /metrics page for Prometheus to scrape."""

import asyncio
import time
from typing import Literal

from aiohttp import web

from gcm_otel.component import Exporter, ExporterConfig
from gcm_otel.config import Address
from gcm_otel.config.tls import ServerTls
from gcm_otel.serving import serving
from gcm_otel.signals import Batch, Event

from .dcgm import DcgmView
from .page import Page
from .text import CONTENT_TYPE


class Config(ExporterConfig, kw_only=True):
    listen: Address = Address("127.0.0.1", 9469)
    """Where /metrics is served. For a Prometheus on another machine, write `0.0.0.0:9469`."""
    tls: ServerTls | None = None
    """Serve HTTPS."""
    names: Literal["otlp", "dcgm-exporter", "both"] = "otlp"
    """Serve the names that OTLP gives, dcgm-exporter's default GPU metrics, or both."""


class PrometheusExporter(Exporter[Config]):
    """Serves the latest metrics on /metrics, under the names that OTLP gives them in Prometheus."""

    def setup(self) -> None:
        names = self.config.names
        dcgm = DcgmView(self.node.name, self.context.board) if names != "otlp" else None
        self._page = Page(self.node.resource(), own_names=names != "dcgm-exporter", dcgm=dcgm)
        self._tls = self.config.tls.context() if self.config.tls else None

    def wants(self, event: Event) -> bool:
        return False

    async def export_metrics(self, batch: Batch) -> None:
        self._page.update(batch, time.monotonic())

    async def run(self) -> None:
        app = web.Application()
        app.add_routes([web.get("/metrics", self._metrics), web.get("/", self._index)])
        async with serving(app, self.config.listen, self._tls, shutdown_timeout=0.5):
            self.status.ok()
            await asyncio.Event().wait()

    async def _metrics(self, request: web.Request) -> web.Response:
        body = self._page.render(time.monotonic())
        response = web.Response(body=body, headers={"Content-Type": CONTENT_TYPE})
        if "gzip" in request.headers.get("Accept-Encoding", ""):
            response.enable_compression(web.ContentCoding.gzip)
        return response

    async def _index(self, request: web.Request) -> web.Response:
        return web.Response(text="gcm-otel: the metrics are at /metrics\n")
