"""A transaction remembers rows and writes heartbeats together, and neither may show."""

import asyncio

import pytest

from gcm_otel.actuator.model import NodeRecord
from gcm_otel.actuator.store import Database
from gcm_otel.actuator.store.fleet import node_key
from gcm_otel.actuator.store.items import LEASES, Lease
from gcm_otel.events import Health


@pytest.fixture
async def database(database_url):
    database = Database(database_url)
    yield database
    await database.close()


def record(node, boot_id="boot-1", cluster="c"):
    told = {"hardware_id": "m", "health": Health.HEALTHY, "seen_at": 0, "sent_ns": 0}
    return NodeRecord(cluster=cluster, node=node, boot_id=boot_id, **told)


async def test_a_transaction_reads_what_it_has_written(database):
    with database.transaction() as ledger:
        assert (ledger.get(LEASES, ""), ledger.each(LEASES, "")) == (None, [])
        ledger.put(LEASES, "", "", lease := Lease("me", 1))
        ledger.get(LEASES, "").holder = "a change that is not saved"
        assert (ledger.get(LEASES, ""), ledger.each(LEASES, "")) == (lease, [lease])
        ledger.drop(LEASES, "", "")
        assert (ledger.get(LEASES, ""), ledger.each(LEASES, "")) == (None, [])
        ledger.save_node(record("n1"))
        assert ledger.count_nodes("c") == 1
        ledger.save_node(record("n1", "boot-2"))
        assert ledger.nodes({}) == [ledger.node("c", "n1")] == [record("n1", "boot-2")]


async def test_rows_that_are_fetched_together_are_each_the_right_one(database):
    stored = [record(f"n{n}", f"{c}-{n}", c) for c in "cd" for n in range(600)]
    await database.write(lambda ledger: [ledger.save_node(node) for node in stored])
    names = [*((node.cluster, node.node) for node in stored), ("c", "absent")]
    reads = [node_key(*name) for name in names]
    found = await database.write(lambda ledger: [ledger.node(*name) for name in names], reads)
    assert found == [*stored, None]


async def test_a_write_that_fails_leaves_nothing_and_spares_those_of_its_commit(database):
    def fail(ledger):
        ledger.save_node(record("n2"))
        raise ValueError

    writes = [database.write(lambda ledger: ledger.save_node(record("n1"))), database.write(fail)]
    await asyncio.gather(*writes, return_exceptions=True)
    assert await database.read(lambda ledger: ledger.nodes({})) == [record("n1")]
