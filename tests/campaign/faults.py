"""What goes wrong, and how often. Each fault returns whether it met its target."""

import contextlib
import itertools
import random
import signal
import socket
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from gcm_otel.actuator.leadership import LEASE_SECONDS
from tests.support.actuator import token

PER_SECOND = 12
XIDS_PER_FAULT = 0.4
JUMPS = (-86400, -3600, -30, 30, 3600, 86400)


class Draw(NamedTuple):
    fleet: object
    node: object
    seconds: float
    jump: int


@contextlib.contextmanager
def _for(seconds, undo):
    try:
        yield
        time.sleep(seconds)
    finally:
        undo()


def _kill_agent(draw):
    """Mostly one that is at work: a busy machine could else keep it starting for ever."""
    return (draw.seconds < 0.4 or draw.node.signal_child(0)) and draw.node.kill()


def _kill_actuator(draw):
    """In mid-action if one comes soon, and only once it has had the time to act since the last."""
    fleet, deadline = draw.fleet, time.monotonic() + draw.seconds
    if time.monotonic() < fleet.spared_until:
        return False
    before = len(list(fleet.actions.iterdir()))
    while len(list(fleet.actions.iterdir())) == before and time.monotonic() < deadline:
        time.sleep(0.02)
    fleet.spared_until = time.monotonic() + 3 * LEASE_SECONDS
    return fleet.actuator.kill()


def _outage(server, draw):
    with _for(draw.seconds, lambda: setattr(server, "down", False)):
        server.down = True
    return True


def _full_disk(daemon, draw):
    with _for(draw.seconds, lambda: daemon.fill_disk(False)):
        return daemon.fill_disk(True)


def _clock_jump(daemon, draw):
    with _for(draw.seconds, lambda: daemon.set_clock(0)):
        daemon.set_clock(draw.jump)
    return True


def _database_outage(draw):
    if postgres := draw.fleet.postgres:
        with _for(draw.seconds, postgres.start):
            postgres.stop()
    else:
        with draw.fleet.database.connect() as other, _for(draw.seconds, other.rollback):
            other.exec_driver_sql("BEGIN IMMEDIATE")
    return True


def _deaf_subscriber(draw):
    subscriber = draw.fleet.enter_context(socket.socket())
    subscriber.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
    head = f"GET /v1/events HTTP/1.1\r\nHost: 127.0.0.1\r\nAuthorization: Bearer {token('viewer')}"
    try:
        subscriber.connect(("127.0.0.1", draw.fleet.port))
        subscriber.sendall(f"{head}\r\n\r\n".encode())
        return subscriber.recv(12, socket.MSG_PEEK | socket.MSG_WAITALL).endswith(b"200")
    except ConnectionError:
        return False


def _reply(server, fault):
    return lambda draw: getattr(draw.node, server).spoil(fault)


FAULTS = {
    "agent: kill -9": (8, _kill_agent),
    "agent: kill -9 of the NVML child": (8, lambda draw: draw.node.signal_child(signal.SIGKILL)),
    "agent: full disk": (8, lambda draw: _full_disk(draw.node, draw)),
    "agent: clock jump": (8, lambda draw: _clock_jump(draw.node, draw)),
    "agent: actuator unreachable": (4, lambda draw: _outage(draw.node.proxy, draw)),
    "agent: backend outage": (6, lambda draw: _outage(draw.node.backend, draw)),
    **{
        f"agent: {fault} exchange with the {peer}": (weight, _reply(server, fault))
        for peer, server, weight in [("actuator", "proxy", 5), ("backend", "backend", 4)]
        for fault in ("slow", "truncated", "partial", "lost")
    },
    "actuator: kill -9": (2, _kill_actuator),
    "actuator: full disk": (1, lambda draw: _full_disk(draw.fleet.actuator, draw)),
    "actuator: clock jump": (2, lambda draw: _clock_jump(draw.fleet.actuator, draw)),
    "actuator: database outage": (1, _database_outage),
    "actuator: subscriber that never reads": (2, _deaf_subscriber),
}
"""By kind: how many cards of the deck it has, and what it does."""


def inject(fleet, count, seed):
    """Overlapping faults, until `count` have met their targets and every kind has. By kind.

    The seed fixes the order, the targets and the times, but not what each process is then doing.
    """
    chance, met, busy = random.Random(seed), Counter(), defaultdict(threading.Lock)
    deck = [kind for kind, (cards, _) in FAULTS.items() for _ in range(cards)]
    tally = threading.Lock()

    def strike(kind, draw, lock):
        try:
            if FAULTS[kind][1](draw):
                with tally:
                    met[kind] += 1
        finally:
            lock.release()

    cards = (kind for _ in itertools.count() for kind in chance.sample(deck, len(deck)))
    with ThreadPoolExecutor(64) as pool:
        strikes = []
        for drawn, kind in enumerate(cards):
            with tally:
                enough, unmet = met.total() >= count, [k for k in FAULTS if not met[k]]
            if enough and not unmet:
                break
            assert drawn < 3 * count + 200, f"too few faults meet their targets; never: {unmet}"
            kind = chance.choice(unmet) if enough else kind
            draw = Draw(
                fleet, chance.choice(fleet.nodes), chance.uniform(0.2, 2), chance.choice(JUMPS)
            )
            if chance.random() < XIDS_PER_FAULT:
                draw.node.log_xid()
            time.sleep(chance.expovariate(PER_SECOND))
            lock = busy[kind, draw.node.name if kind.startswith("agent") else None]
            if lock.acquire(blocking=False):
                strikes.append(pool.submit(strike, kind, draw, lock))
    for done in strikes:
        done.result()
    return met
