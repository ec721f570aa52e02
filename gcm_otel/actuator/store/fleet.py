"""What agents have said of their nodes."""

from sqlalchemy import bindparam, func, select

from gcm_otel.actuator.model import NodeRecord
from gcm_otel.actuator.store.rows import Rows, Where, matching, to_json
from gcm_otel.actuator.store.schema import alerts, nodes
from gcm_otel.events import Alert

# Built once, since these run for every heartbeat or alert.
_NODE = select(nodes.c.body).where(
    nodes.c.cluster == bindparam("cluster"), nodes.c.node == bindparam("node")
)
_ALERT = select(alerts.c.body).where(
    *(alerts.c[name] == bindparam(name) for name in ("cluster", "node", "id"))
)


class FleetBook(Rows):
    def node(self, cluster: str, node: str) -> NodeRecord | None:
        return self._one(NodeRecord, _NODE, cluster=cluster, node=node)

    def save_node(self, record: NodeRecord) -> None:
        self._upsert(nodes, cluster=record.cluster, node=record.node, body=to_json(record))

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
        query = select(nodes.c.body).where(*matching(nodes, where))
        return self._all(NodeRecord, query.order_by(nodes.c.cluster, nodes.c.node))

    def count_nodes(self, cluster: str) -> int:
        return self.connection.scalar(select(func.count()).where(nodes.c.cluster == cluster)) or 0

    def alerts(self, where: Where, limit: int | None = None) -> list[Alert]:
        """The latest first."""
        query = select(alerts.c.body).where(*matching(alerts, where))
        return self._all(Alert, query.order_by(alerts.c.received_at.desc()).limit(limit))
