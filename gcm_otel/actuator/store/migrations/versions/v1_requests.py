"""Repairs, the requests behind them, the audit, and what agents report."""

from alembic import op
from sqlalchemy import BigInteger, Column, Double, Integer, Text

revision = "1"
down_revision = None


def upgrade() -> None:
    serial = BigInteger().with_variant(Integer, "sqlite")
    op.create_table(
        "repairs",
        Column("sequence", serial, primary_key=True),
        Column("id", Text, nullable=False, unique=True),
        *(Column(name, Text, nullable=False) for name in ("cluster", "node", "state", "body")),
        Column("updated_at", Double, nullable=False),
        sqlite_autoincrement=True,
    )
    op.create_index("repairs_by_node", "repairs", ["cluster", "node", "state"])
    op.create_index("repairs_by_state", "repairs", ["state", "cluster"])
    op.create_table(
        "requests",
        Column("key", Text, primary_key=True),
        *(Column(name, Text, nullable=False) for name in ("cluster", "node", "origin")),
        *(Column(name, Text) for name in ("alert_id", "repair_id", "outcome")),
        Column("received_at", Double, nullable=False),
        Column("outcome_at", Double),
    )
    op.create_index("requests_by_alert", "requests", ["alert_id"])
    op.create_index("requests_by_repair", "requests", ["repair_id"])
    op.create_index("requests_by_time", "requests", ["cluster", "received_at"])
    op.create_table(
        "events",
        Column("sequence", serial, primary_key=True),
        Column("at", Double, nullable=False),
        *(Column(name, Text, nullable=False) for name in ("cluster", "body")),
        *(Column(name, Text) for name in ("node", "repair_id")),
        sqlite_autoincrement=True,
    )
    op.create_index("events_by_node", "events", ["cluster", "node"])
    op.create_index("events_by_repair", "events", ["repair_id"])
    op.create_table(
        "nodes",
        *(Column(name, Text, primary_key=True) for name in ("cluster", "node")),
        Column("body", Text, nullable=False),
    )
    op.create_table(
        "alerts",
        *(Column(name, Text, primary_key=True) for name in ("cluster", "node", "id")),
        *(Column(name, Text, nullable=False) for name in ("state", "body")),
        Column("received_at", Double, nullable=False),
    )
    op.create_index("alerts_by_state", "alerts", ["state", "cluster"])
