"""Statements that read or write many rows at once.

PostgreSQL gets a batch as one JSON parameter: the text is then the same for any number of rows, so
it is planned once, and the driver does no work for each row.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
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


Key = tuple[Lookup, tuple[str, ...]]


def look_up(connection: Connection, key: Key) -> list[Any]:
    """What the key's rows give."""
    lookup, values = key
    rows = connection.exec_driver_sql(_select_one(lookup, connection.dialect.name), values).all()
    return [row[0] for row in rows]


def look_up_all(connection: Connection, keys: Iterable[Key]) -> dict[Key, list[Any]]:
    """The same for many keys, of any lookups, in one statement."""
    found: dict[Key, list[Any]] = {key: [] for key in keys}
    wanted: defaultdict[Lookup, list[tuple[str, ...]]] = defaultdict(list)
    for lookup, values in found:
        wanted[lookup].append(values)
    lookups = tuple(sorted(wanted, key=id))  # In any fixed order, so that the text recurs.
    statement = _select_many(lookups, connection.dialect.name)
    rows = connection.exec_driver_sql(statement, tuple(to_json(wanted[one]) for one in lookups))
    for part, position, value, _ in rows.all():
        lookup = lookups[part]
        found[lookup, wanted[lookup][position]].append(value)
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
def _select_many(lookups: tuple[Lookup, ...], dialect: str) -> str:
    parts = (f"SELECT {n}, {_rows_of(lookup, dialect)}" for n, lookup in enumerate(lookups))
    return f"{' UNION ALL '.join(parts)} ORDER BY 4"


def _rows_of(lookup: Lookup, dialect: str) -> str:
    """Each key's position, what a row of it gives, and that row's rank.

    CROSS JOIN and OFFSET keep each planner from scanning the table in place of its index.
    """
    table, parts = lookup.table.name, range(len(lookup.by))
    rank = f"row_number() OVER (ORDER BY t.{lookup.order})" if lookup.order else "0"
    columns = f"t.{lookup.gives}, {rank}"
    if dialect == "sqlite":
        fits = _fits(lookup, [f"json_extract(k.value, '$[{n}]')" for n in parts])
        return f"k.key, {columns} FROM json_each(?) k CROSS JOIN {table} t WHERE {fits}"
    fits = _fits(lookup, [f"k.value ->> {n}" for n in parts])
    return (
        f"k.ordinality - 1, {columns} FROM jsonb_array_elements(%s::jsonb) WITH ORDINALITY k, "
        f"LATERAL (SELECT * FROM {table} t WHERE {fits} OFFSET 0) t"
    )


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
