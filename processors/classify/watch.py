"""One rule's condition on one series, over time."""

import math
from typing import Any

import msgspec

from gcm_otel.signals import SECOND

from .rules import Rule

_BUCKETS = 60


class Watch(msgspec.Struct, kw_only=True, omit_defaults=True):
    """Stored, so a new field needs a default."""

    seen_ns: int | None = None
    total: float | None = None
    """A counter's last value."""
    baseline_ns: int = 0
    steps: list[tuple[int, float]] = []
    """The counter's increases within the window."""
    met: bool = False
    since_ns: int | None = None
    """Since when `met` has been as it is, without a gap."""
    readings: int = 0
    gathered: dict[str, Any] = {}
    """Evidence from other metrics, since the condition began to hold."""

    def restart(self) -> None:
        self.total, self.steps, self.since_ns, self.readings = None, [], None, 0

    def read(self, rule: Rule, value: float, now: int, max_gap: float) -> float | None:
        """Take a sample. Returns what the rule measures, or `None` where that is not known."""
        if not math.isfinite(value):
            return None
        elapsed = -1 if self.seen_ns is None else now - self.seen_ns
        self.seen_ns = now
        # After a gap or a jump of the clock, nothing is known to have held all along.
        if not 0 <= elapsed <= max_gap * SECOND:
            self.since_ns = None
            if not 0 <= elapsed <= (rule.window or 0) * SECOND:
                self.restart()
        if rule.window:
            window = rule.window * SECOND
            increase = self._increase(value, now, window, elapsed)
            if increase is None:
                return None
            value = increase / rule.window if rule.measure == "rate" else increase
            # Part of a window can show too much, but never too little.
            if now - self.baseline_ns < window and (rule.above is None or not rule.met_by(value)):
                return None
        met = rule.met_by(value)
        if met != self.met or self.since_ns is None:
            self.met, self.since_ns, self.readings = met, now, 0
        self.readings += 1
        return value

    def lasted(self, seconds: float | None, now: int) -> bool:
        return self.since_ns is not None and now - self.since_ns >= (seconds or 0) * SECOND

    def _increase(self, value: float, now: int, window: float, elapsed: int) -> float | None:
        last, self.total = self.total, value
        if last is None:
            self.baseline_ns = now
            return None
        # A fall is a reset, a wrap, or a sum that lost a term. Counting the new value as an
        # increase would be right only for the first, so it is a new baseline.
        step = max(value - last, 0)
        if elapsed > window:
            step *= window / elapsed
        self.steps = [(at, size) for at, size in self.steps if now - at < window]
        if step and self.steps and now - self.steps[-1][0] < window / _BUCKETS:
            self.steps[-1] = (self.steps[-1][0], self.steps[-1][1] + step)
        elif step:
            self.steps.append((now, step))
        return sum(size for _, size in self.steps)
