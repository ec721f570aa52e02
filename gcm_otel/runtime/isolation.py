"""Keeps one component's failure from becoming the agent's."""

import asyncio
import logging
import signal
import threading
import time
from collections.abc import Awaitable, Callable
from typing import Any

from gcm_otel.component import Component, Poller, Processor
from gcm_otel.errors import ComponentError, SourceAbsent, explain
from gcm_otel.runtime.backoff import Backoff
from gcm_otel.signals import Batch

log = logging.getLogger(__name__)

PROCESSOR_DEADLINE = 5.0
PROCESSOR_REST = 30.0
"""How long a processor that hung is left out, so that it cannot stall every batch."""
ABSENT_RETRY = 60.0


async def attempt(
    component: Component[Any], work: Callable[[], Awaitable[None]]
) -> Exception | None:
    """Await the work, and turn a failure into the component's status."""
    try:
        await work()
    except SourceAbsent as error:
        component.status.absent(str(error))
        return error
    except Exception as error:
        report(component, error)
        return error
    return None


async def supervise(component: Component[Any]) -> None:
    """Run the component, and again whenever it fails."""
    interval = component.config.interval if isinstance(component, Poller) else None
    backoff = Backoff(first=1.0, ceiling=interval or 30.0)
    while True:
        started = time.monotonic()
        error = await attempt(component, component.run)
        if error is None:
            return
        if time.monotonic() - started > 60:
            backoff.reset()
        if isinstance(error, SourceAbsent) and interval is not None:
            await asyncio.sleep(max(interval, min(6 * interval, ABSENT_RETRY)))
        else:
            await asyncio.sleep(backoff.delay())


def report(component: Component[Any], error: BaseException, part: str = "") -> None:
    component.status.fail(explain(error), part)
    if not isinstance(error, ComponentError | OSError):
        log.debug("%s failed", component.status.label, exc_info=error)


class _Overdue(BaseException):
    """Not an `Exception`, so that the processor's own handlers let it through."""


class GuardedProcessor:
    """Runs a processor on the loop. If it throws or hangs, the batch goes on without it."""

    def __init__(self, processor: Processor[Any]) -> None:
        self.processor = processor
        self._resting_until = 0.0

    def process(self, batch: Batch) -> None:
        if self._resting_until and time.monotonic() < self._resting_until:
            return
        try:
            _within_deadline(self.processor.process, batch)
        except _Overdue:
            self._resting_until = time.monotonic() + PROCESSOR_REST
            self.processor.status.fail(f"no answer within {PROCESSOR_DEADLINE:g}s", "process")
        except Exception as error:
            report(self.processor, error, "process")
        else:
            if batch.series or batch.events:  # Coping with a tick proves nothing.
                self.processor.status.ok("process")


def _interrupt(*_: object) -> None:
    raise _Overdue


def _within_deadline(process: Callable[[Batch], None], batch: Batch) -> None:
    if threading.current_thread() is not threading.main_thread():  # Only it gets signals.
        process(batch)
        return
    previous = signal.signal(signal.SIGALRM, _interrupt)
    signal.setitimer(signal.ITIMER_REAL, PROCESSOR_DEADLINE)
    try:
        process(batch)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
