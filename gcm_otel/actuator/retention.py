"""Forgets history that is older than the site wants kept. Nothing that is still in use goes."""

import asyncio
from functools import partial

from sqlalchemy import ColumnElement, Table, exists, func, select, tuple_

from gcm_otel.actuator.model import State
from gcm_otel.actuator.offenders import ALERT_GPUS
from gcm_otel.actuator.policy import HOUR
from gcm_otel.actuator.site import Site
from gcm_otel.actuator.store import Ledger
from gcm_otel.actuator.store.schema import alerts, events, items, repairs, requests, runs

ROWS_PER_STEP = 2_000
"""Of each table in one transaction, so that requests wait only a moment."""

_CLOSED = [state.value for state in State if not state.is_open]


async def keep_pruned(site: Site) -> None:
    while True:
        await prune(site)
        await asyncio.sleep(HOUR)


async def prune(site: Site) -> None:
    policies = [cluster.config.policy for cluster in site.clusters.values()]
    # The ladder and the rails count from this history.
    kept = max([site.config.retention, *(max(p.ladder.window, p.cooldown) for p in policies)])
    while await site.database.write(partial(_step, kept=kept)):  # noqa: ASYNC110
        await asyncio.sleep(0.05)


def _step(ledger: Ledger, kept: float) -> bool:
    """Whether there may be more to forget."""
    before = ledger.now - kept
    ended = repairs.c.state.in_(_CLOSED) & repairs.c.holding.is_not(True)
    has_repair = exists().where(repairs.c.id == requests.c.repair_id)
    has_request = exists().where(requests.c.alert_id == items.c.key)
    # The last event stays, or a subscriber's cursor would seem to be from another database.
    last_event = select(func.max(events.c.sequence)).scalar_subquery()
    old = [
        (events, (events.c.at < before) & (events.c.sequence < last_event)),
        (repairs, ended & (repairs.c.updated_at < before)),
        (requests, (requests.c.received_at < before) & ~has_repair),
        (runs, runs.c.at < before),
        (alerts, (alerts.c.state == "resolved") & (alerts.c.received_at < before)),
        (items, (items.c.kind == ALERT_GPUS.name) & ~has_request),
    ]
    return max(_delete(ledger, table, condition) for table, condition in old) == ROWS_PER_STEP


def _delete(ledger: Ledger, table: Table, condition: ColumnElement[bool]) -> int:
    chosen = select(*table.primary_key).where(condition).limit(ROWS_PER_STEP).correlate(None)
    return ledger.delete(table, tuple_(*table.primary_key).in_(chosen))
