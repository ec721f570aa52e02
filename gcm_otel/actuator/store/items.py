"""Small things that are found by key."""

from dataclasses import dataclass
from typing import Generic, TypeVar

import msgspec
from sqlalchemy import bindparam, delete, select

from gcm_otel.actuator.model import Controls, Machine, Silence
from gcm_otel.actuator.store.rows import Rows, to_json
from gcm_otel.actuator.store.schema import items

T = TypeVar("T")

_IN_SCOPE = [items.c[name] == bindparam(name) for name in ("kind", "scope")]
_ALL = select(items.c.body).where(*_IN_SCOPE).order_by(items.c.key)
_ONE = select(items.c.body).where(*_IN_SCOPE, items.c.key == bindparam("key"))


@dataclass(frozen=True, slots=True)
class Shelf(Generic[T]):
    """One kind of item. Its name is part of the stored format; its scope is usually a cluster."""

    name: str
    type: type[T]


class Lease(msgspec.Struct):
    holder: str
    until: float


CONTROLS = Shelf("controls", Controls)
SILENCES = Shelf("silence", Silence)
MACHINES = Shelf("machine", Machine)
LEASES = Shelf("lease", Lease)


class ItemBook(Rows):
    def get(self, shelf: Shelf[T], scope: str, key: str = "") -> T | None:
        return self._one(shelf.type, _ONE, kind=shelf.name, scope=scope, key=key)

    def each(self, shelf: Shelf[T], scope: str) -> list[T]:
        return self._all(shelf.type, _ALL, kind=shelf.name, scope=scope)

    def put(self, shelf: Shelf[T], scope: str, key: str, value: T) -> None:
        self._upsert(items, kind=shelf.name, scope=scope, key=key, body=to_json(value))

    def drop(self, shelf: Shelf[T], scope: str, key: str) -> None:
        item = (items.c.kind == shelf.name, items.c.scope == scope, items.c.key == key)
        self.connection.execute(delete(items).where(*item))

    def controls(self, cluster: str) -> Controls:
        return self.get(CONTROLS, cluster) or Controls()

    def silences(self, cluster: str) -> list[Silence]:
        """Those in force or to come."""
        return [silence for silence in self.each(SILENCES, cluster) if silence.ends_at > self.now]
