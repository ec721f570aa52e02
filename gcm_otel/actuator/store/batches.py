"""Statements that read or write many rows at once.

PostgreSQL gets a batch as one JSON parameter: the text is then the same for any number of rows, so
it is planned once, and the driver does no work for each row.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache
from operator import itemgetter
from typing import Any

import msgspec
from sqlalchemy import Connection, Table

Row = dict[str, Any]


@dataclass(frozen=True, eq=False, slots=True)
class Lookup:
    """A way to find rows: by the values of some columns. The strings are SQL."""

    table: Table
    by: tuple[str, ...]
    gives: str = "body"
    only: str = "1 = 1"
    order: str | None = None
    """Unset where `by` is the primary key."""


def look_up(
    connection: Connection, lookup: Lookup, keys: Sequence[tuple[str, ...]]
) -> list[list[Any]]:
    """What the rows of each key give."""
    dialect = connection.dialect.name
    if len(keys) == 1:
        rows = connection.exec_driver_sql(_select_one(lookup, dialect), keys[0]).all()
        return [[row[0] for row in rows]]
    found: list[list[Any]] = [[] for _ in keys]
    rows = connection.exec_driver_sql(_select_many(lookup, dialect), (to_json(keys),)).all()
    for position, value in rows:
        found[position].append(value)
    return found


def store(
    connection: Connection, table: Table, rows: Collection[Row], replacing: tuple[str, ...] = ()
) -> None:
    """Insert the rows, in order. Each replaces the one that has the same `replacing` columns."""
    dialect, columns = connection.dialect.name, tuple(next(iter(rows)))
    statement = _insert(table, columns, replacing, dialect)
    if dialect == "sqlite":
        connection.exec_driver_sql(statement, list(map(itemgetter(*columns), rows)))
    else:
        connection.exec_driver_sql(statement, (to_json(list(rows)),))


def to_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


@cache
def _select_one(lookup: Lookup, dialect: str) -> str:
    fits = _fits(lookup, ["?" if dialect == "sqlite" else "%s"] * len(lookup.by))
    order = f" ORDER BY {lookup.order}" if lookup.order else ""
    return f"SELECT {lookup.gives} FROM {lookup.table.name} t WHERE {fits}{order}"


@cache
def _select_many(lookup: Lookup, dialect: str) -> str:
    """CROSS JOIN and OFFSET keep each planner from scanning the table in place of its index."""
    table, parts = lookup.table.name, range(len(lookup.by))
    order = f" ORDER BY t.{lookup.order}" if lookup.order else ""
    if dialect == "sqlite":
        fits = _fits(lookup, [f"json_extract(k.value, '$[{n}]')" for n in parts])
        source = f"json_each(?) k CROSS JOIN {table} t WHERE {fits}"
        return f"SELECT k.key, t.{lookup.gives} FROM {source}{order}"
    fits = _fits(lookup, [f"k.value ->> {n}" for n in parts])
    source = (
        "jsonb_array_elements(%s::jsonb) WITH ORDINALITY k, "
        f"LATERAL (SELECT * FROM {table} t WHERE {fits} OFFSET 0) t"
    )
    return f"SELECT k.ordinality - 1, t.{lookup.gives} FROM {source}{order}"


def _fits(lookup: Lookup, values: list[str]) -> str:
    equal = (f"t.{name} = {value}" for name, value in zip(lookup.by, values, strict=True))
    return " AND ".join([*equal, f"({lookup.only})"])


@cache
def _insert(
    table: Table, columns: tuple[str, ...], replacing: tuple[str, ...], dialect: str
) -> str:
    names = ", ".join(columns)
    if dialect == "sqlite":
        rows = f"VALUES ({', '.join('?' * len(columns))})"
    else:
        records = f"json_populate_recordset(NULL::{table.name}, %s::json)"
        rows = f"SELECT {names} FROM {records} WITH ORDINALITY ORDER BY ordinality"
    statement = f"INSERT INTO {table.name} ({names}) {rows}"
    if not replacing:
        return statement
    changes = ", ".join(f"{name} = excluded.{name}" for name in columns if name not in replacing)
    return f"{statement} ON CONFLICT ({', '.join(replacing)}) DO UPDATE SET {changes}"
