"""An exporter's bounded queue of events, kept across restarts."""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterable

import msgspec

from gcm_otel.events import Alert, RepairRequest
from gcm_otel.runtime.state import ComponentState
from gcm_otel.signals import Event


class Entry(msgspec.Struct, frozen=True):
    sequence: int
    event: Event

    @property
    def key(self) -> str:
        return f"{self.event.name}:{self.event.id or self.sequence}"


class Outbox:
    """A durable outbox stores each change at once; any other stores what is left at `spill`."""

    def __init__(
        self,
        state: ComponentState,
        limit: int,
        durable: bool,
        pushed_out: Callable[[Entry], None] = lambda entry: None,
    ) -> None:
        self._state, self._limit, self._durable = state, limit, durable
        self._pushed_out = pushed_out
        stored = sorted(state.load_all(Entry).values(), key=lambda entry: entry.sequence)
        self._entries: OrderedDict[str, Entry] = OrderedDict()
        # What may be dropped, in the order to drop it: raw events, and only then alerts.
        self._raw: OrderedDict[str, None] = OrderedDict()
        self._alerts: OrderedDict[str, None] = OrderedDict()
        self._sequence = itertools.count(stored[-1].sequence + 1 if stored else 0)
        for entry in stored:
            self._add(entry)

    def __len__(self) -> int:
        return len(self._entries)

    def events(self) -> list[Event]:
        return [entry.event for entry in self._entries.values()]

    def oldest(self, count: int) -> list[Entry]:
        return list(itertools.islice(self._entries.values(), count))

    def put(self, event: Event) -> int:
        """Queue the event, in place of one with its id. Returns how many that pushed out."""
        entry = Entry(next(self._sequence), event)
        self._add(entry)
        if self._durable:
            self._state.save(entry, entry.key)
        expendable = self._raw or self._alerts
        if len(self._entries) <= self._limit or not expendable:
            return 0
        oldest = self._entries[next(iter(expendable))]
        self.remove([oldest])
        self._pushed_out(oldest)
        return 1

    def remove(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            key = entry.key
            if self._entries.get(key) is entry:  # Else a newer one came while it was being sent.
                del self._entries[key]
                self._raw.pop(key, None)
                self._alerts.pop(key, None)
                self._state.delete(key)

    def spill(self) -> None:
        for key, entry in self._entries.items():
            self._state.save(entry, key)

    def _add(self, entry: Entry) -> None:
        key, name = entry.key, entry.event.name
        self._entries[key] = entry
        self._entries.move_to_end(key)
        if name != RepairRequest.event_name:
            (self._alerts if name == Alert.event_name else self._raw)[key] = None
