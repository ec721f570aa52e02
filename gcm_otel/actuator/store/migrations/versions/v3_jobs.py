"""The jobs that each machine ran."""

from alembic import op
from sqlalchemy import Boolean, Column, Double, Text

revision = "3"
down_revision = "2"


def upgrade() -> None:
    op.create_table(
        "jobs",
        *(Column(name, Text, primary_key=True) for name in ("cluster", "job", "node")),
        *(Column(name, Text, nullable=False) for name in ("family", "machine")),
        Column("ended_at", Double, nullable=False),
        Column("failed", Boolean),
        Column("gpus", Text),
    )
    op.create_index("jobs_by_time", "jobs", ["cluster", "ended_at"])
