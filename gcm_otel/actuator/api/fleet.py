"""Nodes as their agents report them, and the machines that nodes have left."""

import msgspec
from aiohttp import web

from gcm_otel.actuator import desk
from gcm_otel.actuator.access import Right
from gcm_otel.actuator.api.routing import CLUSTERS, PLACES, Body, Call, Reason, Route, respond
from gcm_otel.actuator.errors import Invalid
from gcm_otel.actuator.store import Ledger
from gcm_otel.actuator.store.items import MACHINES
from gcm_otel.actuator.views import MachineView, NodeView
from gcm_otel.events import Health


class NodeList(msgspec.Struct):
    nodes: list[NodeView]


class MachineList(msgspec.Struct):
    machines: list[MachineView]


class Revalidation(Body, kw_only=True):
    cluster: str
    hardware_id: str
    reason: Reason
    """What showed the machine to be sound."""


async def list_nodes(call: Call) -> web.Response:
    """List the nodes whose agents have reported."""
    clusters, where = call.clusters(), call.filters("node")

    def read(ledger: Ledger) -> list[NodeView]:
        views = []
        for cluster in clusters:
            timeout = cluster.config.policy.agent_timeout
            for agent in ledger.nodes({**where, "cluster": [cluster.name]}):
                silent = ledger.now - agent.seen_at > timeout
                views.append(NodeView.of(agent, health=Health.UNKNOWN if silent else agent.health))
        return views

    return respond(NodeList(await call.site.database.read(read)))


async def list_machines(call: Call) -> web.Response:
    """List the machines that nodes were migrated away from."""
    names = [cluster.name for cluster in call.clusters()]
    found = await call.site.database.read(
        lambda db: [m for n in names for m in db.each(MACHINES, n)]
    )
    return respond(MachineList([MachineView.of(machine) for machine in found]))


async def revalidate(call: Call) -> web.Response:
    """Record that a machine has been re-validated, so that nodes may rejoin on it again."""
    asked, by = await call.json(Revalidation), call.caller.name
    call.cluster(asked.cluster)
    if not asked.hardware_id.isprintable():
        raise Invalid("hardware_id holds a character that is not printable")
    machine = await call.site.database.write(
        lambda ledger: desk.revalidate(ledger, asked.cluster, asked.hardware_id, by, asked.reason)
    )
    return respond(MachineView.of(machine))


ROUTES = [
    Route("GET", "/v1/nodes", Right.READ, list_nodes, PLACES, returns=NodeList),
    Route("GET", "/v1/machines", Right.READ, list_machines, CLUSTERS, returns=MachineList),
    Route(
        "POST",
        "/v1/machines/revalidate",
        Right.EXECUTE,
        revalidate,
        body=Revalidation,
        returns=MachineView,
    ),
]
