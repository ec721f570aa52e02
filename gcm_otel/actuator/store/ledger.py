"""Typed reads and writes inside one transaction."""

from collections.abc import Collection, Mapping
from functools import cache
from typing import Any, Literal, TypeVar

import msgspec
from sqlalchemy import Connection, Executable, Table, bindparam, func, insert, select, text, update

from gcm_otel.actuator.model import AuditEvent, Fault, NodeRecord, Repair, State, Step
from gcm_otel.actuator.store.schema import alerts, events, nodes, repairs, requests
from gcm_otel.events import Alert, RepairOutcome

T = TypeVar("T")

_OPEN = [state.value for state in State if state.is_open]
MAX_HISTORY = 200
"""Lines kept in a repair itself. The audit has them all."""

# Built once, since these run for every heartbeat or request.
_NODE = select(nodes.c.body).where(
    nodes.c.cluster == bindparam("cluster"), nodes.c.node == bindparam("node")
)
_ALERT = select(alerts.c.body).where(
    *(alerts.c[name] == bindparam(name) for name in ("cluster", "node", "id"))
)
_REQUEST = select(requests.c.repair_id).where(requests.c.key == bindparam("key"))
_REPAIR = select(repairs.c.body).where(repairs.c.id == bindparam("id"))
_OPEN_REPAIR = select(repairs.c.body).where(
    repairs.c.cluster == bindparam("cluster"),
    repairs.c.node == bindparam("node"),
    repairs.c.state.in_(_OPEN),
)
_UPDATE_REPAIR = update(repairs).where(repairs.c.id == bindparam("repair_id"))


class Ledger:
    def __init__(self, connection: Connection, now: float) -> None:
        self.connection = connection
        self.now = now
        self.appended = False

    def repair(self, repair_id: str) -> Repair | None:
        return self._one(Repair, _REPAIR, id=repair_id)

    def open_repair(self, cluster: str, node: str) -> Repair | None:
        return self._one(Repair, _OPEN_REPAIR, cluster=cluster, node=node)

    def repairs(
        self, where: Mapping[str, Collection[str]], after: int, limit: int
    ) -> list[tuple[int, Repair]]:
        """Oldest first, each with its cursor. `where` gives the values allowed in a column."""
        query = select(repairs.c.sequence, repairs.c.body).where(
            repairs.c.sequence > after, *(repairs.c[c].in_(v) for c, v in where.items())
        )
        rows = self.connection.execute(query.order_by(repairs.c.sequence).limit(limit))
        return [(sequence, msgspec.json.decode(body, type=Repair)) for sequence, body in rows]

    def record(self, repair: Repair, event: str, actor: str, note: str) -> None:
        """Store a change to a repair, with a line in its history and one in the audit."""
        repair.history.append(Step(at=self.now, state=repair.state, actor=actor, note=note))
        del repair.history[1:-MAX_HISTORY]
        self.save(repair)
        self.audit(
            f"repair.{event}",
            repair.cluster,
            actor,
            note,
            node=repair.node,
            repair=msgspec.structs.replace(repair, history=[]),
        )

    def save(self, repair: Repair) -> None:
        repair.version += 1
        repair.updated_at = self.now
        row = {"state": repair.state.value, "updated_at": self.now, "body": _json(repair)}
        if repair.version == 1:
            keys = {"id": repair.id, "cluster": repair.cluster, "node": repair.node}
            self.connection.execute(insert(repairs), row | keys)
        else:
            self.connection.execute(_UPDATE_REPAIR, row | {"repair_id": repair.id})

    def known_request(self, key: str) -> tuple[bool, str | None]:
        """Whether the key has been seen, and the repair that it went to."""
        row = self.connection.execute(_REQUEST, {"key": key}).first()
        return row is not None, row and row.repair_id

    def remember_request(
        self, cluster: str, node: str, fault: Fault, repair_id: str | None
    ) -> None:
        self.connection.execute(
            insert(requests),
            {
                "key": fault.key,
                "cluster": cluster,
                "node": node,
                "origin": fault.origin.value,
                "alert_id": fault.alert_id,
                "repair_id": repair_id,
                "received_at": self.now,
            },
        )

    def settle_requests(self, repair_id: str, outcome: Literal["carried_out", "dismissed"]) -> None:
        """Note what the agents behind a repair are to be told."""
        unsettled = (requests.c.repair_id == repair_id) & requests.c.outcome.is_(None)
        self.connection.execute(
            update(requests).where(unsettled).values(outcome=outcome, outcome_at=self.now)
        )

    def outcomes(self, cluster: str, alert_ids: Collection[str]) -> list[RepairOutcome]:
        """The news for these alerts. One whose repair is still under way has none."""
        query = select(requests).where(
            requests.c.alert_id.in_(alert_ids), requests.c.cluster == cluster
        )
        rows = self.connection.execute(query.order_by(requests.c.received_at))
        latest = {row.alert_id: row for row in rows}
        news = []
        for alert_id in alert_ids:
            if (row := latest.get(alert_id)) is None:
                news.append(RepairOutcome(alert_id=alert_id, outcome="unknown"))
            elif row.outcome:
                age = max(self.now - row.outcome_at, 0.0)
                news.append(
                    RepairOutcome(
                        alert_id=alert_id, outcome=row.outcome, repair_id=row.repair_id, age=age
                    )
                )
        return news

    def node(self, cluster: str, node: str) -> NodeRecord | None:
        return self._one(NodeRecord, _NODE, cluster=cluster, node=node)

    def save_node(self, record: NodeRecord) -> None:
        self._upsert(nodes, cluster=record.cluster, node=record.node, body=_json(record))

    def alert(self, cluster: str, node: str, alert_id: str) -> Alert | None:
        return self._one(Alert, _ALERT, cluster=cluster, node=node, id=alert_id)

    def save_alert(self, cluster: str, alert: Alert) -> None:
        self._upsert(
            alerts,
            cluster=cluster,
            node=alert.node,
            id=alert.id,
            state="resolved" if alert.state == "resolved" else "open",
            received_at=self.now,
            body=_json(alert),
        )

    def audit(
        self,
        event: str,
        cluster: str,
        actor: str,
        note: str,
        *,
        node: str | None = None,
        repair: Repair | None = None,
        detail: Any = None,
    ) -> None:
        entry = AuditEvent(
            type=f"gcm.{event}",
            at=self.now,
            cluster=cluster,
            node=node,
            actor=actor,
            note=note,
            repair=repair,
            detail=msgspec.to_builtins(detail or {}),
        )
        keys = {"cluster": cluster, "node": node, "repair_id": repair and repair.id}
        self.connection.execute(insert(events), keys | {"at": self.now, "body": _json(entry)})
        self.appended = True

    def events(
        self, where: Mapping[str, Collection[str]], after: int, limit: int
    ) -> list[AuditEvent]:
        query = select(events.c.sequence, events.c.body).where(
            events.c.sequence > after, *(events.c[c].in_(v) for c, v in where.items())
        )
        rows = self.connection.execute(query.order_by(events.c.sequence).limit(limit))
        return [
            msgspec.structs.replace(msgspec.json.decode(body, type=AuditEvent), sequence=sequence)
            for sequence, body in rows
        ]

    def last_event(self) -> int:
        return self.connection.scalar(select(func.max(events.c.sequence))) or 0

    def _one(self, kind: type[T], query: Executable, **parameters: Any) -> T | None:
        body = self.connection.scalar(query, parameters)
        return None if body is None else msgspec.json.decode(body, type=kind)

    def _upsert(self, table: Table, **row: Any) -> None:
        self.connection.execute(_upsert_statement(table), row)


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()


@cache
def _upsert_statement(table: Table) -> Executable:
    """In the form that SQLite and PostgreSQL share, which SQLAlchemy has no one construct for."""
    names = [column.name for column in table.columns]
    keys = [column.name for column in table.primary_key]
    changes = ", ".join(f"{name} = excluded.{name}" for name in names if name not in keys)
    return text(
        f"INSERT INTO {table.name} ({', '.join(names)}) VALUES (:{', :'.join(names)}) "
        f"ON CONFLICT ({', '.join(keys)}) DO UPDATE SET {changes}"
    )
