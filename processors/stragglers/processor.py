from gcm_otel.component import Processor
from gcm_otel.config import Settings
from gcm_otel.signals import Batch


class Config(Settings, kw_only=True):
    pass


class StragglersProcessor(Processor[Config]):
    """Compares each GPU with its peers under the same job, and names the slow ones."""

    follows = ("jobs",)

    def process(self, batch: Batch) -> None:
        pass
