"""What agents have said of their nodes."""

from sqlalchemy import Connection, bindparam, func, select

from gcm_otel.actuator.model import NodeRecord
from gcm_otel.actuator.store.rows import Key, Rows, Where, matching, to_json
from gcm_otel.actuator.store.schema import alerts, nodes
from gcm_otel.events import Alert

# Built once, since it runs for every alert.
_ALERT = select(alerts.c.body).where(
    *(alerts.c[name] == bindparam(name) for name in ("cluster", "node", "id"))
)


def node_key(cluster: str, node: str) -> Key:
    return nodes, (cluster, node)


class FleetBook(Rows):
    def __init__(self, connection: Connection, now: float) -> None:
        super().__init__(connection, now)
        self._unwritten: dict[Key, dict[str, str]] = {}

    def node(self, cluster: str, node: str) -> NodeRecord | None:
        return self._by_key(NodeRecord, node_key(cluster, node))

    def save_node(self, record: NodeRecord) -> None:
        """A transaction's heartbeats are written together, by `flush`."""
        key = node_key(record.cluster, record.node)
        body = self._bodies[key] = to_json(record)
        self._unwritten[key] = {"cluster": record.cluster, "node": record.node, "body": body}

    def flush(self) -> None:
        """Due before the commit, and before any query of the nodes' table."""
        if self._unwritten:
            self._upsert_all(nodes, list(self._unwritten.values()))
            self._unwritten.clear()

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
            body=to_json(alert),
        )

    def nodes(self, where: Where) -> list[NodeRecord]:
        self.flush()
        query = select(nodes.c.body).where(*matching(nodes, where))
        return self._all(NodeRecord, query.order_by(nodes.c.cluster, nodes.c.node))

    def count_nodes(self, cluster: str) -> int:
        self.flush()
        return self.connection.scalar(select(func.count()).where(nodes.c.cluster == cluster)) or 0

    def alerts(self, where: Where, limit: int | None = None) -> list[Alert]:
        """The latest first."""
        query = select(alerts.c.body).where(*matching(alerts, where))
        return self._all(Alert, query.order_by(alerts.c.received_at.desc()).limit(limit))
