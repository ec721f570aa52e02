"""`/v1/repairs`."""

from typing import Annotated, Any

import msgspec
from aiohttp import web

from gcm_otel.actuator import intake
from gcm_otel.actuator.access import Right
from gcm_otel.actuator.api.routing import PAGING, PLACES, Call, Route, respond
from gcm_otel.actuator.config import Role
from gcm_otel.actuator.errors import Invalid, NotFound
from gcm_otel.actuator.model import Fault, Origin, State
from gcm_otel.actuator.views import RepairPage, repair_view
from gcm_otel.events import Action
from gcm_otel.text import unknown

Identifier = Annotated[str, msgspec.Meta(pattern=r"^[!-~]{1,200}(?![\s\S])")]


class NewRepair(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    cluster: str
    node: str
    action: Action
    detector: Identifier
    request_id: Identifier
    evidence: dict[str, Any] = {}


async def request_repair(call: Call) -> web.Response:
    """Ask for a repair. 201 if it is new; 200 for a known key, or a merge into the open one."""
    asked = await call.json(NewRepair)
    by_operator = call.caller.role is Role.OPERATOR
    check, xid = asked.evidence.get("check"), asked.evidence.get("xid")
    if xid is not None and type(xid) is not int:
        raise Invalid("evidence.xid must be a whole number")
    fault = Fault(
        key=f"detector {asked.detector} {asked.request_id}",
        origin=Origin.OPERATOR if by_operator else Origin.EXTERNAL,
        requested_by=call.caller.name if by_operator else f"external:{asked.detector}",
        check=check if isinstance(check, str) else "",
        xid=xid,
        action=asked.action,
        evidence=asked.evidence,
        received_at=call.site.database.clock(),
    )
    intake.check_evidence(fault)
    call.site.check_node(asked.cluster, asked.node)
    repair, is_new = await call.site.database.write(
        lambda ledger: intake.submit(ledger, asked.cluster, asked.node, fault)
    )
    assert repair is not None  # Only an agent's request can be from a past boot.
    return respond(repair_view(repair), 201 if is_new else 200)


async def list_repairs(call: Call) -> web.Response:
    """List repairs, oldest first."""
    where, (after, limit) = call.filters("cluster", "node", "state"), call.page()
    if "open" in where.get("state", ()):
        where["state"] += [state for state in State if state.is_open]
    for state in where.get("state", ()):
        if state not in (known := ["open", *State]):
            raise Invalid(unknown("state", state, known))
    rows = await call.site.database.read(lambda ledger: ledger.repairs(where, after, limit + 1))
    cursor = str(rows[limit - 1][0]) if len(rows) > limit else None
    return respond(RepairPage([repair_view(repair) for _, repair in rows[:limit]], cursor))


async def show_repair(call: Call) -> web.Response:
    """Show one repair."""
    repair_id = call.request.match_info["id"]
    repair = await call.site.database.read(lambda ledger: ledger.repair(repair_id))
    if repair is None:
        raise NotFound(f'there is no repair "{repair_id}"')
    return respond(repair_view(repair))


_FILTERS = PLACES | {"state": "Only these states; `open` stands for all but the last three."}
ROUTES = [
    Route("POST", "/v1/repairs", Right.REQUEST, request_repair),
    Route("GET", "/v1/repairs", Right.READ, list_repairs, query=PAGING | _FILTERS),
    Route("GET", "/v1/repairs/{id}", Right.READ, show_repair),
]
