"""Small things that are found by key."""

from dataclasses import dataclass
from typing import Generic, TypeVar

import msgspec
from sqlalchemy import Connection, bindparam, delete, select

from gcm_otel.actuator.model import Controls, Machine, Silence
from gcm_otel.actuator.store.rows import Key, Rows, to_json
from gcm_otel.actuator.store.schema import items

T = TypeVar("T")

_IN_SCOPE = [items.c[name] == bindparam(name) for name in ("kind", "scope")]
_ALL = select(items.c.body).where(*_IN_SCOPE).order_by(items.c.key)


@dataclass(frozen=True, slots=True)
class Shelf(Generic[T]):
    """One kind of item. Its name is part of the stored format; its scope is usually a cluster."""

    name: str
    type: type[T]

    def key(self, scope: str, key: str) -> Key:
        return items, (self.name, scope, key)


class Lease(msgspec.Struct):
    holder: str
    until: float


CONTROLS = Shelf("controls", Controls)
SILENCES = Shelf("silence", Silence)
MACHINES = Shelf("machine", Machine)
LEASES = Shelf("lease", Lease)


class ItemBook(Rows):
    def __init__(self, connection: Connection, now: float) -> None:
        super().__init__(connection, now)
        self._scopes: dict[tuple[str, str], list[str]] = {}
        """The bodies that `each` has read, since every heartbeat asks for the silences."""

    def get(self, shelf: Shelf[T], scope: str, key: str = "") -> T | None:
        return self._by_key(shelf.type, shelf.key(scope, key))

    def each(self, shelf: Shelf[T], scope: str) -> list[T]:
        if (bodies := self._scopes.get((shelf.name, scope))) is None:
            bodies = list(self.connection.scalars(_ALL, {"kind": shelf.name, "scope": scope}))
            self._scopes[shelf.name, scope] = bodies
        return [msgspec.json.decode(body, type=shelf.type) for body in bodies]

    def put(self, shelf: Shelf[T], scope: str, key: str, value: T) -> None:
        self._upsert(items, kind=shelf.name, scope=scope, key=key, body=to_json(value))
        self._changed(shelf, scope, key)

    def drop(self, shelf: Shelf[T], scope: str, key: str) -> None:
        item = (items.c.kind == shelf.name, items.c.scope == scope, items.c.key == key)
        self.connection.execute(delete(items).where(*item))
        self._changed(shelf, scope, key)

    def _changed(self, shelf: Shelf[T], scope: str, key: str) -> None:
        self._bodies.pop(shelf.key(scope, key), None)
        self._scopes.pop((shelf.name, scope), None)

    def controls(self, cluster: str) -> Controls:
        return self.get(CONTROLS, cluster) or Controls()

    def silences(self, cluster: str) -> list[Silence]:
        """Those in force or to come."""
        return [silence for silence in self.each(SILENCES, cluster) if silence.ends_at > self.now]
