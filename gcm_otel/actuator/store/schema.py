"""The tables. A row is a struct of `model` as JSON, beside the columns that it is found by.

A change here needs a migration in `migrations/versions`; a test compares the two.
"""

from sqlalchemy import BigInteger, Boolean, Column, Double, Index, Integer, MetaData, Table, Text

metadata = MetaData()

# SQLite numbers rows by itself only for a key of exactly this type.
Serial = BigInteger().with_variant(Integer, "sqlite")

repairs = Table(
    "repairs",
    metadata,
    Column("sequence", Serial, primary_key=True),
    Column("id", Text, nullable=False, unique=True),
    Column("cluster", Text, nullable=False),
    Column("node", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("updated_at", Double, nullable=False),
    Column("body", Text, nullable=False),
    Column("holding", Boolean),
    Column("external_start", Double),
    Column("acted_at", Double),
    Index("repairs_by_holding", "holding", "cluster"),
    Index("repairs_by_external_start", "cluster", "external_start"),
    Index("repairs_by_node", "cluster", "node", "state"),
    Index("repairs_by_state", "state", "cluster"),
    sqlite_autoincrement=True,
)

requests = Table(
    "requests",
    metadata,
    Column("key", Text, primary_key=True),
    Column("cluster", Text, nullable=False),
    Column("node", Text, nullable=False),
    Column("origin", Text, nullable=False),
    Column("alert_id", Text),
    Column("repair_id", Text),
    Column("received_at", Double, nullable=False),
    Column("outcome", Text),
    Column("outcome_at", Double),
    Column("counted", Boolean),
    Index("requests_by_alert", "alert_id"),
    Index("requests_by_repair", "repair_id"),
    Index("requests_by_time", "cluster", "received_at"),
)

events = Table(
    "events",
    metadata,
    Column("sequence", Serial, primary_key=True),
    Column("at", Double, nullable=False),
    Column("cluster", Text, nullable=False),
    Column("node", Text),
    Column("repair_id", Text),
    Column("body", Text, nullable=False),
    Index("events_by_node", "cluster", "node"),
    Index("events_by_repair", "repair_id"),
    sqlite_autoincrement=True,
)

nodes = Table(
    "nodes",
    metadata,
    Column("cluster", Text, primary_key=True),
    Column("node", Text, primary_key=True),
    Column("body", Text, nullable=False),
)

alerts = Table(
    "alerts",
    metadata,
    Column("cluster", Text, primary_key=True),
    Column("node", Text, primary_key=True),
    Column("id", Text, primary_key=True),
    Column("state", Text, nullable=False),
    Column("received_at", Double, nullable=False),
    Column("body", Text, nullable=False),
    Index("alerts_by_state", "state", "cluster"),
)

runs = Table(
    "runs",
    metadata,
    Column("sequence", Serial, primary_key=True),
    Column("cluster", Text, nullable=False),
    Column("node", Text, nullable=False),
    Column("machine", Text, nullable=False),
    Column("at", Double, nullable=False),
    Column("body", Text, nullable=False),
    Index("runs_by_machine", "cluster", "machine"),
    Index("runs_by_node", "cluster", "node"),
)

# One row for each job on each of its nodes. It has no body: the database adds these up.
jobs = Table(
    "jobs",
    metadata,
    Column("cluster", Text, primary_key=True),
    Column("job", Text, primary_key=True),
    Column("node", Text, primary_key=True),
    Column("family", Text, nullable=False),
    Column("machine", Text, nullable=False),
    Column("ended_at", Double, nullable=False),
    Column("failed", Boolean),
    Column("gpus", Text),
    Index("jobs_by_time", "cluster", "ended_at"),
)

# Small things that are found by key: switches, silences, machines, the lease, cursors.
items = Table(
    "items",
    metadata,
    Column("kind", Text, primary_key=True),
    Column("scope", Text, primary_key=True),
    Column("key", Text, primary_key=True),
    Column("body", Text, nullable=False),
)
