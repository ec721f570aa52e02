"""The key of every request, and what became of it."""

from collections.abc import Collection
from typing import Literal

from sqlalchemy import bindparam, distinct, func, insert, select, update

from gcm_otel.actuator.model import Fault
from gcm_otel.actuator.store.rows import Rows
from gcm_otel.actuator.store.schema import requests
from gcm_otel.events import RepairOutcome

_REQUEST = select(requests.c.repair_id).where(requests.c.key == bindparam("key"))
# Given the cluster too, SQLite would go by `requests_by_time` and read all of its history.
_FOR_ALERTS = (
    select(requests)
    .where(requests.c.alert_id.in_(bindparam("alert_ids", expanding=True)))
    .order_by(requests.c.received_at)
)
_REMEMBER = insert(requests)
_ASKING = select(func.count(distinct(requests.c.node))).where(
    requests.c.cluster == bindparam("cluster"),
    requests.c.received_at > bindparam("since"),
    requests.c.counted,
)


class RequestBook(Rows):
    def known_request(self, key: str) -> tuple[bool, str | None]:
        """Whether the key has been seen, and the repair that it went to."""
        row = self.connection.execute(_REQUEST, {"key": key}).first()
        return row is not None, row and row.repair_id

    def remember_request(
        self, cluster: str, node: str, fault: Fault, repair_id: str | None, counted: bool = False
    ) -> None:
        """`counted` says whether the breaker counts it."""
        row = {
            "key": fault.key,
            "cluster": cluster,
            "node": node,
            "origin": fault.origin.value,
            "alert_id": fault.alert_id,
            "repair_id": repair_id,
            "received_at": self.now,
            "counted": counted,
        }
        self.connection.execute(_REMEMBER, row)

    def nodes_asking(self, cluster: str, since: float) -> int:
        return self.connection.scalar(_ASKING, {"cluster": cluster, "since": since}) or 0

    def move_requests(self, keys: Collection[str], repair_id: str) -> None:
        moved = update(requests).where(requests.c.key.in_(keys)).values(repair_id=repair_id)
        self.connection.execute(moved)

    def settle_requests(
        self,
        repair_id: str,
        outcome: Literal["carried_out", "dismissed"],
        but: Collection[str] = (),
    ) -> None:
        """Note what the agents behind a repair are to be told, but for the keys in `but`."""
        unsettled = update(requests).where(
            requests.c.repair_id == repair_id,
            requests.c.outcome.is_(None),
            requests.c.key.not_in(but),
        )
        self.connection.execute(unsettled.values(outcome=outcome, outcome_at=self.now))

    def outcomes(self, cluster: str, alert_ids: Collection[str]) -> list[RepairOutcome]:
        """The news for these alerts. One whose repair is still under way has none."""
        rows = self.connection.execute(_FOR_ALERTS, {"alert_ids": list(alert_ids)})
        latest = {row.alert_id: row for row in rows if row.cluster == cluster}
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
