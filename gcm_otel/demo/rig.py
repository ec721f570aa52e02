"""Wires a real agent and a real actuator to simulated hardware, in this process."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from gcm_otel.actuator.config import ActuatorConfig
from gcm_otel.actuator.model import Repair
from gcm_otel.actuator.server import running
from gcm_otel.actuator.site import Site
from gcm_otel.component import ScraperConfig
from gcm_otel.config import Address, Duration
from gcm_otel.config.agent import ComponentSpec, decode_agent_config
from gcm_otel.config.document import document_of
from gcm_otel.demo.hardware import SimulatedGpus, SimulatedNode
from gcm_otel.errors import ComponentError
from gcm_otel.registry import Role
from gcm_otel.runtime.agent import Agent
from gcm_otel.runtime.state import StateStore

CLUSTER = "simulated"
PATIENCE = 60.0


class Rig:
    def __init__(self, node: SimulatedNode, agent: Agent, site: Site, url: str) -> None:
        self.node, self.agent, self.site, self.url = node, agent, site, url

    async def repairs(self) -> list[Repair]:
        rows = await self.site.database.read(lambda ledger: ledger.repairs({}, 0, 100))
        return [repair for _, repair in rows]

    async def until(self, what: str, reached: Callable[[list[Repair]], object]) -> None:
        try:
            async with asyncio.timeout(PATIENCE):
                while not reached(await self.repairs()):  # noqa: ASYNC110
                    await asyncio.sleep(0.1)
        except TimeoutError:
            raise ComponentError(f"the demo waited in vain for {what}") from None


@contextlib.asynccontextmanager
async def rig(folder: Path) -> AsyncIterator[Rig]:
    node = SimulatedNode("simulated-01", folder / "node")
    async with running(ActuatorConfig(listen=Address("127.0.0.1", 0)), folder) as (site, url):
        agent = _agent(node, url, folder / "tokens/agent.token")
        agent.start()
        try:
            yield Rig(node, agent, site, url)
        finally:
            await agent.stop()


def _agent(node: SimulatedNode, url: str, token_file: Path) -> Agent:
    parts: dict[str, dict[str, object]] = {
        "receivers": {"kmsg": {"path": node.kernel_log}, "infiniband": {"interval": "500ms"}},
        "processors": {"xid": {}, "classify": {}},
        "exporters": {"actuator": {"endpoint": url, "token_file": token_file}},
    }
    pipeline = {role: list(names) for role, names in parts.items()}
    service = {"cluster": CLUSTER, "node": node.name, "pipelines": {"health": pipeline}}
    document = document_of({**parts, "service": service}, "demo")
    config = decode_agent_config(document, node.root)
    # Not an installed component, so that no real node can be configured with it.
    gpus = ComponentSpec(SimulatedGpus, ScraperConfig(interval=Duration(1)), document)
    config.components[Role.RECEIVER]["simulated-gpus"] = gpus
    config.service.pipelines["health"].receivers.insert(0, "simulated-gpus")
    return Agent(config, StateStore())
