"""The chart on a real API server. There is no kubelet, so the tests start the pods' programs."""

import base64
import contextlib
import json
import re

import pytest
import yaml

from gcm_otel import __version__
from tests.deploy.chart import CHART, NAME, helm, install, settings
from tests.support.backends import get
from tests.support.harness import (
    GCM_OTEL,
    REPOSITORY,
    free_port,
    gcm_otel,
    json_lines,
    listening,
    process,
    wait_for,
)
from tests.support.kubernetes import kubernetes_cluster
from tests.test_end_to_end import boot, log_xid

PLAIN_RBAC = REPOSITORY / "configs/kubernetes/rbac.yaml"
GUIDE = (REPOSITORY / "docs/deploy-kubernetes.md").read_text()


def by_name(text):
    return {(o["kind"], o["metadata"]["name"]): o for o in yaml.safe_load_all(text) if o}


def render(*values, flags=()):
    done = helm("template", NAME, CHART, *flags, *settings(*values))
    assert done.returncode == 0, done.stderr
    return by_name(done.stdout)


@pytest.fixture(scope="module")
def kube(tmp_path_factory):
    with kubernetes_cluster(tmp_path_factory.mktemp("kube")) as cluster:
        receivers = [f"agent.config.receivers.{name}=null" for name in ("nvml", "npd")]
        cluster.values = [*receivers, f"agent.metricsPort={free_port()}"]
        install(cluster, *cluster.values)
        yield cluster


def stored(kube, kind, name):
    group = "apis/apps" if kind in ("daemonsets", "deployments") else "api"
    return kube.http.get(f"/{group}/v1/namespaces/{NAME}/{kind}/{name}").raise_for_status().json()


def test_the_chart_is_of_this_release_and_passes_lint():
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == __version__
    done = helm("lint", "--strict", CHART, *settings())
    assert done.returncode == 0, done.stdout


def test_the_actuators_rights_are_those_of_the_plain_manifest():
    def rights(objects):
        return {
            key: [found.get(part) for part in ("rules", "roleRef", "subjects")]
            for key, found in objects.items()
            if "Role" in key[0] and key[1] != "gcm-otel-agent"
        }

    plain = rights(by_name(PLAIN_RBAC.read_text()))
    assert rights(render("actuator.rebootByPod=true")) == plain
    assert rights(render()) == {key: plain[key] for key in plain if key[1] != "gcm-otel-reboot"}


@pytest.mark.parametrize(
    "example", ["{}", *re.findall(r"```yaml\n(.*?)```", GUIDE, re.DOTALL)], ids=len
)
def test_the_configs_are_valid_by_default_and_with_each_example_of_the_guide(tmp_path, example):
    (tmp_path / "values.yaml").write_text(example)
    objects = render(flags=["-f", tmp_path / "values.yaml"])
    env = {"NODE_NAME": "n001", "NODE_IP": "::1", "DATABASE_URL": "postgresql://db.example/gcm"}
    for part in ("agent", "actuator"):
        [(name, text)] = objects["ConfigMap", f"{NAME}-{part}"]["data"].items()
        (tmp_path / name).write_text(text)
        done = gcm_otel("validate", "-c", tmp_path / name, env=env)
        assert (done.stderr, f"a valid {part} config" in done.stdout) == ("", True)


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("image.repository=", "build the Dockerfile"),
        ("actuator.replicas=2", "cannot share SQLite"),
        ("actuator.mode=auto", "automatic"),
        ("actuator.rebootbypod=true", "rebootbypod"),
    ],
)
def test_a_bad_value_is_refused_with_its_cause(value, cause):
    done = helm("template", NAME, CHART, *settings(value))
    assert (done.returncode, cause in done.stderr) == (1, True)


def test_an_upgrade_keeps_the_tokens_and_restarts_only_what_changed(kube):
    def state():
        pods = [("daemonsets", "gcm-otel-agent"), ("deployments", "gcm-otel-actuator")]
        return [stored(kube, "secrets", "gcm-otel-tokens")["data"]] + [
            stored(kube, *pod)["spec"]["template"] for pod in pods
        ]

    before = state()
    assert len(set(before[0].values())) == 3
    install(kube, *kube.values, "actuator.mode=approve", verb="upgrade")
    assert [old == new for old, new in zip(before, state(), strict=True)] == [True, True, False]


def test_a_default_that_was_removed_stays_removed_when_values_are_reused(kube):
    defaults = yaml.safe_load((CHART / "values.yaml").read_text())["agent"]["config"]["receivers"]
    removed = [f"agent.config.receivers.{name}=null" for name in defaults]
    labels = [r"nodeSelector.nvidia\.com/gpu\.present=null", "nodeSelector.pool=gpu"]
    try:
        install(kube, *removed, *labels, "agent.config.receivers.host.interval=1m", verb="upgrade")
        done = helm("upgrade", NAME, CHART, "--reuse-values", kubeconfig=kube.kubeconfig)
        assert done.returncode == 0, done.stderr
        agent, actuator = (
            yaml.safe_load(stored(kube, "configmaps", f"{NAME}-{part}")["data"][f"{part}.yaml"])
            for part in ("agent", "actuator")
        )
        assert list(agent["receivers"]) == ["host"]
        assert actuator["clusters"]["default"]["scheduler"]["node_selector"] == {"pool": "gpu"}
        pods = stored(kube, "daemonsets", f"{NAME}-agent")["spec"]["template"]["spec"]
        assert pods["nodeSelector"] == {"pool": "gpu"}
    finally:
        install(kube, *kube.values, verb="upgrade")


def test_the_agent_may_only_get_nodes_and_the_actuator_makes_no_pod_unasked(kube):
    def may(part, verb, resource):
        asked = {"verb": verb, "resource": resource, "namespace": NAME}
        spec = {"user": f"system:serviceaccount:{NAME}:{NAME}-{part}", "resourceAttributes": asked}
        path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
        return kube.http.post(path, json={"spec": spec}).json()["status"]["allowed"]

    asked = [("get", "nodes"), ("patch", "nodes"), ("create", "pods"), ("get", "secrets")]
    assert [may("agent", *right) for right in asked] == [True, False, False, False]
    assert [may("actuator", *right) for right in asked] == [True, True, False, False]


@contextlib.contextmanager
def pod(kube, folder, kind, part, api_port):
    """Runs a stored pod's program with its volumes under `folder`, and passes its probes."""
    spec = stored(kube, kind, f"{NAME}-{part}")["spec"]["template"]["spec"]
    [container] = spec["containers"]
    volumes = {volume["name"]: volume for volume in spec["volumes"]}

    def local(text):
        text = re.sub(
            r"(0\.0\.0\.0|gcm-otel-actuator\.gcm-otel\.svc):9470", f"127.0.0.1:{api_port}", text
        )
        return re.sub(r"/(etc/gcm-otel|var/lib/gcm-otel|host)\b", rf"{folder}\g<0>", text)

    for mount in container["volumeMounts"]:
        volume, files = volumes[mount["name"]], {}
        if "configMap" in volume:
            files = stored(kube, "configmaps", volume["configMap"]["name"])["data"]
        elif secret := volume.get("secret"):
            data = stored(kube, "secrets", secret["secretName"])["data"]
            paths = {item["path"]: item["key"] for item in secret.get("items", [])}
            paths = paths or {key: key for key in data}
            files = {path: base64.b64decode(data[key]).decode() for path, key in paths.items()}
        target = folder / mount["mountPath"][1:]
        target.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (target / name).write_text(local(text))
    fields = {"spec.nodeName": "n001", "status.hostIP": "127.0.0.1"}
    env = {
        e["name"]: local(e.get("value") or fields[e["valueFrom"]["fieldRef"]["fieldPath"]])
        for e in container["env"]
    }
    env["KUBECONFIG"] = str(kube.service_account(spec["serviceAccountName"], NAME))
    ports = {p["name"]: p["containerPort"] for p in container["ports"]} | {"api": api_port}
    with process([*GCM_OTEL, *map(local, container["args"])], folder / "log", env) as child:
        wait_for(
            lambda: listening(ports[container["ports"][0]["name"]]) or child.poll() is not None
        )
        assert child.poll() is None, (folder / "log").read_text()
        for probe in (container[f"{name}Probe"]["httpGet"] for name in ("readiness", "liveness")):
            assert get(f"http://127.0.0.1:{ports[probe['port']]}{probe['path']}")
        yield env


def test_the_pods_pass_their_probes_and_an_xid_becomes_a_repair(kube, tmp_path):
    kube.add_node("n001", labels={"nvidia.com/gpu.present": "true"})
    node, server, port = tmp_path / "node", tmp_path / "server", free_port()
    boot(node / "host", "boot-1")
    (node / "host/proc/uptime").write_text("86400 0")
    (node / "host/var/log").mkdir(parents=True)
    log_xid(node / "host/var/log")
    with (
        pod(kube, server, "deployments", "actuator", port),
        pod(kube, node, "daemonsets", "agent", port) as env,
    ):
        assert [path.name for path in (node / "etc/gcm-otel/tokens").iterdir()] == ["agent"]
        operator = {"GCM_OTEL_TOKEN": (server / "etc/gcm-otel/tokens/operator").read_text()}
        listing = ["repairs", "list", f"--endpoint=http://127.0.0.1:{port}", "--format=json"]
        repair = json.loads(wait_for(lambda: gcm_otel(*listing, env=operator).stdout))
        assert (repair["node"], repair["action"]) == ("n001", "reboot")
        config = node / "etc/gcm-otel/config/agent.yaml"
        done = gcm_otel("doctor", "-c", config, "--format=json", env=env)
        results = {found["check"]: found["result"] for found in json_lines(done.stdout)}
        assert results.pop("receiver:infiniband") == "absent"
        assert (set(results.values()), "receiver:kubernetes" in results) == ({"ok"}, True), (
            done.stdout
        )


def test_the_plain_manifest_applies(kube):
    for manifest in by_name(PLAIN_RBAC.read_text()).values():
        group = "api/v1" if manifest["apiVersion"] == "v1" else f"apis/{manifest['apiVersion']}"
        where = f"namespaces/{NAME}/" if "namespace" in manifest["metadata"] else ""
        path = f"/{group}/{where}{manifest['kind'].lower()}s?dryRun=All&fieldValidation=Strict"
        assert kube.http.post(path, json=manifest).status_code in (201, 409)
