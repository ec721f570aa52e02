"""What the parts of the ledger share: the transaction, and structs as rows."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import cache
from typing import Any, TypeVar

import msgspec
from sqlalchemy import ColumnElement, Connection, Executable, Table, bindparam, select, text

T = TypeVar("T")
Where = Mapping[str, Collection[str]]
"""The values allowed in each of some columns."""
Key = tuple[Table, tuple[str, ...]]
"""A row, by its table and its primary key."""

_KEYS_PER_QUERY = 500


class Rows:
    def __init__(self, connection: Connection, now: float) -> None:
        self.connection = connection
        self.now = now
        self.appended = False
        """Whether the audit has grown."""
        self._bodies: dict[Key, str | None] = {}
        """What this transaction has read or written by key. Text, so no struct is shared."""

    def preload(self, keys: Iterable[Key]) -> None:
        """Fetch in a few queries the rows that would else take one each."""
        groups: defaultdict[Key, list[str]] = defaultdict(list)
        for table, key in set(keys) - self._bodies.keys():
            groups[table, key[:-1]].append(key[-1])
        for (table, prefix), lasts in groups.items():
            if len(lasts) == 1:
                continue  # The plain query is cheaper.
            names = dict(zip(_key_names(table), prefix, strict=False))
            for start in range(0, len(lasts), _KEYS_PER_QUERY):
                some = lasts[start : start + _KEYS_PER_QUERY]
                rows = self.connection.execute(_select_some(table), {**names, "some": some})
                found = {last: body for last, body in rows.all()}  # noqa: C416
                self._bodies |= {(table, (*prefix, last)): found.get(last) for last in some}

    def _by_key(self, kind: type[T], key: Key) -> T | None:
        if key not in self._bodies:
            table, values = key
            parameters = dict(zip(_key_names(table), values, strict=True))
            self._bodies[key] = self.connection.scalar(_select_one(table), parameters)
        body = self._bodies[key]
        return None if body is None else msgspec.json.decode(body, type=kind)

    def _one(self, kind: type[T], query: Executable, /, **parameters: Any) -> T | None:
        body = self.connection.scalar(query, parameters)
        return None if body is None else msgspec.json.decode(body, type=kind)

    def _all(self, kind: type[T], query: Executable, /, **parameters: Any) -> list[T]:
        bodies = self.connection.scalars(query, parameters)
        return [msgspec.json.decode(body, type=kind) for body in bodies]

    def _upsert(self, table: Table, /, **row: Any) -> None:
        self._upsert_all(table, [row])

    def _upsert_all(self, table: Table, rows: list[dict[str, Any]]) -> None:
        self.connection.execute(_upsert_statement(table), rows)


def matching(table: Table, where: Where) -> list[ColumnElement[bool]]:
    return [table.c[column].in_(values) for column, values in where.items()]


def to_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


@cache
def _key_names(table: Table) -> list[str]:
    return [column.name for column in table.primary_key]


@cache
def _select_one(table: Table) -> Executable:
    return select(table.c.body).where(*(c == bindparam(c.name) for c in table.primary_key))


@cache
def _select_some(table: Table) -> Executable:
    *prefix, last = table.primary_key
    some = last.in_(bindparam("some", expanding=True))
    return select(last, table.c.body).where(*(c == bindparam(c.name) for c in prefix), some)


@cache
def _upsert_statement(table: Table) -> Executable:
    """In the form that SQLite and PostgreSQL share, which SQLAlchemy has no one construct for."""
    names = [column.name for column in table.columns]
    keys = _key_names(table)
    changes = ", ".join(f"{name} = excluded.{name}" for name in names if name not in keys)
    return text(
        f"INSERT INTO {table.name} ({', '.join(names)}) VALUES (:{', :'.join(names)}) "
        f"ON CONFLICT ({', '.join(keys)}) DO UPDATE SET {changes}"
    )
