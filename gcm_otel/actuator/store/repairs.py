"""Repairs, and the actions that they have carried out."""

import msgspec
from sqlalchemy import bindparam, func, insert, literal_column, select, true, union, update

from gcm_otel.actuator.model import Repair, Run, State, Step
from gcm_otel.actuator.store.audit import AuditBook
from gcm_otel.actuator.store.rows import Where, matching, to_json
from gcm_otel.actuator.store.schema import repairs, runs
from gcm_otel.schedulers.base import Cordon

_IS_OPEN = repairs.c.state.in_([literal_column(f"'{s.value}'") for s in State if s.is_open])
MAX_HISTORY = 200
"""Lines kept in a repair itself. The audit has them all."""

_REPAIR = select(repairs.c.body).where(repairs.c.id == bindparam("id"))
_OPEN_REPAIR = select(repairs.c.body).where(
    repairs.c.cluster == bindparam("cluster"),
    repairs.c.node == bindparam("node"),
    _IS_OPEN,
)
_UPDATE_REPAIR = update(repairs).where(repairs.c.id == bindparam("repair_id"))
_INSERT_REPAIR = insert(repairs)

# Building a union costs far more than running it.
_HERE = select(repairs.c.body, repairs.c.sequence).where(repairs.c.cluster == bindparam("cluster"))
_CURRENT, _CURRENT_ON_NODE = (
    union(rows.where(_IS_OPEN), rows.where(repairs.c.holding == true())).order_by("sequence")
    for rows in (_HERE, _HERE.where(repairs.c.node == bindparam("node")))
)
_RECENT = select(runs.c.body, runs.c.sequence).where(
    runs.c.cluster == bindparam("cluster"), runs.c.at > bindparam("since")
)
_RUNS = union(
    *(_RECENT.where(runs.c[name] == bindparam(name)) for name in ("node", "machine"))
).order_by("sequence")


class RepairBook(AuditBook):
    def repair(self, repair_id: str) -> Repair | None:
        return self._one(Repair, _REPAIR, id=repair_id)

    def open_repair(self, cluster: str, node: str) -> Repair | None:
        return self._one(Repair, _OPEN_REPAIR, cluster=cluster, node=node)

    def repairs(
        self, where: Where, after: int, limit: int, newest_first: bool = False
    ) -> list[tuple[int, Repair]]:
        """Each with its cursor."""
        sequence = repairs.c.sequence
        query = select(sequence, repairs.c.body).where(*matching(repairs, where))
        if after:
            query = query.where(sequence < after if newest_first else sequence > after)
        query = query.order_by(sequence.desc() if newest_first else sequence).limit(limit)
        rows = self.connection.execute(query)
        return [(cursor, msgspec.json.decode(body, type=Repair)) for cursor, body in rows]

    def current_repairs(self, cluster: str, node: str | None = None) -> list[Repair]:
        """The open repairs, and the closed ones that still hold a cordon; oldest first."""
        return self._all(Repair, _CURRENT_ON_NODE if node else _CURRENT, cluster=cluster, node=node)

    def clusters_with_open_repairs(self) -> list[str]:
        query = select(repairs.c.cluster).where(_IS_OPEN).distinct()
        return list(self.connection.scalars(query))

    def action_times(self, cluster: str, node: str, since: float) -> list[float]:
        """When actions on the node began, whatever came of them."""
        query = select(repairs.c.acted_at).where(
            repairs.c.cluster == cluster, repairs.c.node == node, repairs.c.acted_at > since
        )
        return list(self.connection.scalars(query))

    def external_starts(self, cluster: str, since: float) -> int:
        recent = (repairs.c.cluster == cluster) & (repairs.c.external_start > since)
        return self.connection.scalar(select(func.count()).where(recent)) or 0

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
        row = {
            "state": repair.state.value,
            "updated_at": self.now,
            "body": to_json(repair),
            "holding": repair.cordon is Cordon.OURS,
            "external_start": repair.external_start,
            "acted_at": repair.acted_at,
        }
        if repair.version == 1:
            keys = {"id": repair.id, "cluster": repair.cluster, "node": repair.node}
            self.connection.execute(_INSERT_REPAIR, row | keys)
        else:
            self.connection.execute(_UPDATE_REPAIR, row | {"repair_id": repair.id})

    def runs(self, cluster: str, node: str, machine: str, since: float) -> list[Run]:
        """The actions carried out on the node or on the machine, oldest first."""
        return self._all(Run, _RUNS, cluster=cluster, node=node, machine=machine, since=since)

    def add_run(self, run: Run) -> None:
        keys = {"cluster": run.cluster, "node": run.node, "machine": run.machine, "at": run.at}
        self.connection.execute(insert(runs), keys | {"body": to_json(run)})

    def rename_machine(self, cluster: str, old: str, new: str) -> None:
        query = select(runs).where(runs.c.cluster == cluster, runs.c.machine == old)
        for row in self.connection.execute(query).all():
            run = msgspec.structs.replace(msgspec.json.decode(row.body, type=Run), machine=new)
            renamed = update(runs).values(machine=new, body=to_json(run))
            self.connection.execute(renamed.where(runs.c.sequence == row.sequence))
