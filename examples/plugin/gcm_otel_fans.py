from pathlib import Path

from gcm_otel.component import Scraper, ScraperConfig
from gcm_otel.errors import SourceAbsent
from gcm_otel.signals import Batch, Kind, Metric, Subject

SPEED = Metric("hw.fan.speed", Kind.GAUGE, "rpm", "Fan speed.")


class Config(ScraperConfig, kw_only=True):
    hwmon: Path | None = None
    """Default: sys/class/hwmon under the node's root."""


class FanReceiver(Scraper[Config]):
    """Fan speeds from the kernel's hardware monitors."""

    metrics = (SPEED,)

    def setup(self) -> None:
        self.folder = self.config.hwmon or self.node.root / "sys/class/hwmon"
        self.fans: dict[Path, Subject] = {}

    def scrape(self, batch: Batch) -> None:
        files = sorted(self.folder.glob("*/fan*_input"))
        if not files:
            raise SourceAbsent(f"{self.folder} lists no fan")
        for file in files:
            if file not in self.fans:
                name = f"{file.parent.name}/{file.name.removesuffix('_input')}"
                self.fans[file] = Subject({"hw.id": name, "hw.type": "fan"})
            batch.record(self.fans[file].series(SPEED), int(file.read_text()))
