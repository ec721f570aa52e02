"""Input past each stated limit, in a process whose memory and time are capped."""

import bz2
import gzip
import lzma
import resource
import zlib

import pytest

from tests.support.actuator import actuator_config, actuator_process, agent_request
from tests.support.harness import gcm_otel, json_lines

MIB = 1 << 20
MEMORY = 256 * MIB
"""Of address space. Each bomb is larger than this once unpacked."""
XID = b"[ 1.0] NVRM: Xid (PCI:0000:3b:00): 79, pid=7, name=a, GPU has fallen off the bus.\n"


def capped(*arguments):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))

    return gcm_otel(*arguments, timeout=30, preexec_fn=cap)


def aliases(first, later):
    """Each level names the one before ten times."""
    levels = [f"a{n}: &a{n} " + later % ",".join([f"*a{n - 1}"] * 10) for n in range(1, 12)]
    return "\n".join([f"a0: &a0 {first}", *levels])


def nodes(hostlist):
    return f'clusters: {{a: {{scheduler: {{type: none, nodes: "{hostlist}"}}}}}}'


CONFIGS = {
    "size": ("#" * (MIB + 1), "1 MiB"),
    "values": ("a: [" + "1," * 100_001 + "]", "100,000 values"),
    "aliases": (aliases("[x]", "[%s]"), "100,000 values"),
    "merges": (aliases("{}", "{<<: [%s]}"), "100,000 values"),
    "aliases of long text": (f"a: &a {'x' * 300_000}\nb: [{'*a,' * 90_000}]", "characters"),
    "values under a long key": (f"? {'k' * 500_000}\n: [{'1,' * 90_000}]", "characters"),
    "nested lists": ("[" * 400_000 + "]" * 400_000, "nest"),
    "nested blocks": ("- " * 400_000, "100 levels"),
    "alias of itself": ("a: &a [*a]", "contains itself"),
    "hostlist range": (nodes("n[0-999999999999]"), "200,000 nodes"),
    "hostlist product": (nodes("n" + "[1-199999]" * 1000), "200,000 nodes"),
    "hostlist repeats": (nodes("n[1-99999]," * 10_000), "200,000 nodes"),
    "hostlist of long names": (nodes("n" * 100_000 + "[1-199999]"), "not a node name"),
}


@pytest.mark.parametrize("name", CONFIGS)
def test_a_config_past_a_limit_is_refused_with_its_cause(name, tmp_path):
    text, cause = CONFIGS[name]
    (file := tmp_path / "config.yaml").write_text(text)
    done = capped("validate", "-c", file)
    assert done.returncode == 3, done.stderr[-500:]
    assert cause in done.stderr
    assert len(done.stderr) < 1000


def test_a_config_without_end_is_refused():
    done = capped("validate", "-c", "/dev/zero")
    assert (done.returncode, "1 MiB" in done.stderr) == (3, True)


@pytest.mark.parametrize("codec", [gzip, bz2, lzma], ids=["gzip", "bzip2", "xz"])
def test_scan_finds_the_faults_around_a_line_larger_than_its_memory(codec, tmp_path):
    bomb = codec.compress(b"x" * MIB) * 300
    (file := tmp_path / "kern.log").write_bytes(
        codec.compress(XID * 200) + bomb + codec.compress(b"\n" + XID.replace(b"79", b"48"))
    )
    done = capped("scan", "--events", "--format", "json", file)
    assert done.returncode == 2, done.stderr[-500:]
    assert {event["code"] for event in json_lines(done.stdout)} == {79, 48}
    assert "skipped" in done.stderr.lower()


@pytest.fixture(scope="module")
def actuator(tmp_path_factory):
    """It may grow by `MEMORY`. Threads reserve address space, so the cap is set once it is up."""
    folder = tmp_path_factory.mktemp("limits")
    env = {"GCM_OTEL_STATE_DIR": str(folder), "MALLOC_ARENA_MAX": "1"}
    with actuator_process(folder, actuator_config(folder), env) as client:
        with open(f"/proc/{client.process.pid}/statm") as statm:  # noqa: PTH123
            cap = int(statm.read().split()[0]) * resource.getpagesize() + MEMORY
        resource.prlimit(client.process.pid, resource.RLIMIT_AS, (cap, cap))
        yield client


@pytest.mark.parametrize(
    ("path", "kind"), [("/v1/logs", "application/x-protobuf"), ("/v1/repairs", "application/json")]
)
def test_the_actuator_refuses_a_large_body_and_a_gzip_bomb(actuator, path, kind):
    # After a full flush a block stands alone, so repeating it makes one stream of 2 GiB.
    packer = zlib.compressobj(wbits=31)
    head, block = (packer.compress(b" " * MIB) + packer.flush(zlib.Z_FULL_FLUSH) for _ in "12")
    for body, encoding in [(b" " * (4 * MIB + 1), "identity"), (head + block * 2047, "gzip")]:
        headers = {"Content-Type": kind, "Content-Encoding": encoding}
        status, answer = actuator.call("POST", path, body, headers=headers)
        assert (status, "4 MiB" in str(answer)) == (413, True)
    assert actuator.repairs("node=n001") == []


def test_the_actuator_refuses_large_evidence_and_takes_the_next_request(actuator):
    status, answer = actuator.request("n002", evidence={"check": "c", "summary": "y" * 3 * MIB})
    assert (status, "64 KiB" in answer["error"]) == (413, True)
    assert actuator.repairs("node=n002") == []
    assert actuator.request("n002")[0] == 201


def test_an_agents_large_evidence_is_refused_by_name(actuator):
    _, answer = actuator.report(agent_request(evidence={"log": "y" * 3 * MIB}).event("", 1))
    assert "64 KiB" in str(answer)
    assert actuator.repairs("node=n001") == []
