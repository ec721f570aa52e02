from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gcm_otel.config import Duration
from gcm_otel.config.agent import decode_agent_config, load_agent_config
from gcm_otel.config.document import parse_document
from gcm_otel.errors import ConfigError
from gcm_otel.registry import Role
from tests.support.harness import REPOSITORY, gcm_otel, json_lines

GOOD = """\
receivers:
  toy:
    interval: 10s
exporters:
  toy:
service:
  node: n001
  pipelines:
    health:
      receivers: [toy]
      exporters: [toy]
"""


def load(text):
    return decode_agent_config(parse_document(text, Path("site.yaml")))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "interval",
            "intervall",
            'site.yaml:3: receivers.toy: unknown key "intervall" (did you mean "interval"?)',
        ),
        ("10s", "10", 'site.yaml:3: receivers.toy.interval: "10" is not a duration'),
        ("10s", "0s", "site.yaml:3: receivers.toy.interval: must be more than zero"),
        ("10s", "[10s]", "site.yaml:3: receivers.toy.interval: expected a single value"),
        (
            "10s",
            "10s\n    interval: 5s",
            'site.yaml:4: receivers.toy: "interval" is already set on line 3',
        ),
        (
            "10s",
            "10s\n    optional: maybe",
            "site.yaml:4: receivers.toy.optional: expected true or false",
        ),
        (
            "  toy:\n    interval",
            "  nvlm:\n    interval",
            'site.yaml:2: receivers.nvlm: unknown receiver "nvlm" (did you mean "nvml"?)',
        ),
        (
            "  toy:\n    interval",
            "  unloadable:\n    interval",
            "site.yaml:2: receivers.unloadable: cannot load",
        ),
        ("    interval", "\tinterval", "site.yaml:3: not valid YAML"),
        (
            "receivers: [toy]",
            "receivers: [toy, nvml]",
            'site.yaml:10: service.pipelines.health.receivers[1]: "nvml" is not defined',
        ),
        ("receivers: [toy]", "receivers: [toy, toy]", "listed twice"),
        ("receivers: [toy]", "receivers: []", "at least one receiver"),
        (
            "      exporters: [toy]\n",
            "",
            'site.yaml:9: service.pipelines.health: missing key "exporters"',
        ),
        (
            "n001",
            "${env:NOT_SET_ANYWHERE}",
            "site.yaml:7: service.node: the environment variable NOT_SET_ANYWHERE is not set",
        ),
        (
            "  toy:\nservice",
            "  toy: {max_queued_events: 0}\nservice",
            "site.yaml:5: exporters.toy.max_queued_events: expected a whole number >= 1",
        ),
        ("n001", "&a [*a]", "alias contains itself"),
    ],
)
def test_a_wrong_config_names_file_line_and_key(old, new, message):
    with pytest.raises(ConfigError) as raised:
        load(GOOD.replace(old, new, 1))
    assert message in str(raised.value)


def test_the_environment_fills_in_values_and_stays_text(monkeypatch):
    monkeypatch.setenv("EVERY", "1m30s")
    monkeypatch.setenv("NAME", "a: [b")
    config = load(
        GOOD.replace("10s", "${env:EVERY}").replace("n001", "${env:NAME}-${env:UNSET:-x}$$")
    )
    assert config.components[Role.RECEIVER]["toy"].settings.interval == 90
    assert config.service.node == "a: [b-x$"


@pytest.mark.parametrize("name", ["001", "no", "1e3", "12:30"])
def test_a_name_that_yaml_would_convert_stays_as_written(name):
    assert load(GOOD.replace("n001", name)).service.node == name


def test_processors_in_an_order_that_cannot_work_are_refused():
    text = f"processors: {{xid: , classify: }}\n{GOOD}      processors: [classify, xid]\n"
    with pytest.raises(ConfigError, match='put "xid" before "classify"'):
        load(text)


def test_anchors_and_merges_work():
    text = GOOD.replace(
        "  toy:\n    interval: 10s",
        "  toy: &base {interval: 7s}\n  toy/2: {<<: *base, timeout: 1s}",
    )
    settings = load(text).components[Role.RECEIVER]["toy/2"].settings
    assert (settings.interval, settings.timeout) == (7, 1)


def test_an_alias_bomb_is_refused():
    lines = ["a0: &a0 [x, x]"] + [f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]" for n in range(1, 40)]
    with pytest.raises(ConfigError, match="100,000 values"):
        load("\n".join(lines))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_the_same(tmp_path, encoding):
    file = tmp_path / "site.yaml"
    file.write_bytes(
        GOOD.replace("n001", "n001\n  state_dir: here").replace("\n", "\r\n").encode(encoding)
    )
    assert load_agent_config(file).state_dir == tmp_path / "here"


@given(st.integers(0, 10**10))
def test_a_duration_reads_back_as_it_is_written(milliseconds):
    assert Duration.parse(str(Duration(milliseconds / 1000))) == pytest.approx(milliseconds / 1000)


@given(st.integers(0, len(GOOD)), st.text(":-[]{}&*!|>'\"%@`#\n\t $<?,a1\0", max_size=6))
def test_any_slip_gives_a_config_or_a_config_error(position, noise):
    try:
        assert load(GOOD[:position] + noise + GOOD[position:]).service.pipelines
    except ConfigError as error:
        assert str(error).startswith("site.yaml")


@pytest.mark.parametrize("command", ["run", "validate", "status"])
def test_commands_exit_3_without_a_traceback(tmp_path, command):
    (tmp_path / "site.yaml").write_text(GOOD.replace("interval", "intervall"))
    for name, message in [
        ("site.yaml", "site.yaml:3: receivers.toy"),
        ("absent.yaml", "No such file"),
    ]:
        result = gcm_otel(command, "-c", tmp_path / name)
        assert (result.returncode, result.stdout) == (3, "")
        assert message in result.stderr
        assert "Traceback" not in result.stderr


def test_bad_usage_exits_3():
    assert [
        gcm_otel(*words).returncode for words in (["nonsense"], ["run", "--nope"], ["validate"])
    ] == [3] * 3


@pytest.mark.parametrize(
    "file", sorted((REPOSITORY / "configs/sites").glob("*.yaml")), ids=lambda f: f.name
)
def test_every_shipped_config_is_valid(file):
    result = gcm_otel("validate", "-c", file)
    assert (result.returncode, result.stderr) == (0, "")


def test_components_lists_every_setting_with_its_help():
    listed = json_lines(gcm_otel("components", "--format", "json").stdout)
    built_in = [component for component in listed if component["name"] not in ("toy", "durable")]
    assert {"kmsg", "nvml", "classify", "otlphttp", "actuator"} <= {c["name"] for c in built_in}
    assert [(c["name"], s["name"]) for c in built_in for s in c["settings"] if not s["help"]] == []
    assert all(component["summary"] for component in built_in)
    assert "interval" in gcm_otel("components", "nvml").stdout


def test_the_vm_guest_config_migrates_for_xid_79():
    line = "NVRM: Xid (PCI:0000:3b:00): 79, pid=1, GPU has fallen off the bus.\n"
    config = REPOSITORY / "configs/sites/vm-guest.yaml"
    result = gcm_otel("scan", "-", "-c", config, "--format", "json", input=line)
    assert [alert["action"] for alert in json_lines(result.stdout)] == ["migrate"]
