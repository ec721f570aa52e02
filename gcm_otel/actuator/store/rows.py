"""What the parts of the ledger share: the transaction, and structs as rows."""

from collections.abc import Collection, Mapping
from functools import cache
from typing import Any, TypeVar

import msgspec
from sqlalchemy import ColumnElement, Connection, Executable, Table, text

T = TypeVar("T")
Where = Mapping[str, Collection[str]]
"""The values allowed in each of some columns."""


class Rows:
    def __init__(self, connection: Connection, now: float) -> None:
        self.connection = connection
        self.now = now
        self.appended = False
        """Whether the audit has grown."""

    def _one(self, kind: type[T], query: Executable, /, **parameters: Any) -> T | None:
        body = self.connection.scalar(query, parameters)
        return None if body is None else msgspec.json.decode(body, type=kind)

    def _all(self, kind: type[T], query: Executable, /, **parameters: Any) -> list[T]:
        bodies = self.connection.scalars(query, parameters)
        return [msgspec.json.decode(body, type=kind) for body in bodies]

    def _upsert(self, table: Table, /, **row: Any) -> None:
        self.connection.execute(_upsert_statement(table), row)


def matching(table: Table, where: Where) -> list[ColumnElement[bool]]:
    return [table.c[column].in_(values) for column, values in where.items()]


def to_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


@cache
def _upsert_statement(table: Table) -> Executable:
    """In the form that SQLite and PostgreSQL share, which SQLAlchemy has no one construct for."""
    names = [column.name for column in table.columns]
    keys = [column.name for column in table.primary_key]
    changes = ", ".join(f"{name} = excluded.{name}" for name in names if name not in keys)
    return text(
        f"INSERT INTO {table.name} ({', '.join(names)}) VALUES (:{', :'.join(names)}) "
        f"ON CONFLICT ({', '.join(keys)}) DO UPDATE SET {changes}"
    )
