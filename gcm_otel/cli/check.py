"""`gcm-otel check`."""

import asyncio
import os
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, get_args

import click
import msgspec

from gcm_otel.checks import reporting
from gcm_otel.checks.base import Check, CheckResult, Scene, Verdict
from gcm_otel.checks.command import CANNOT_TELL
from gcm_otel.checks.dcgm import DcgmDiag
from gcm_otel.checks.nccl import NcclTest
from gcm_otel.checks.runner import overall, run_check
from gcm_otel.checks.sdc import SdcScreen
from gcm_otel.checks.suite import AnyCheck, Suite, run_suite
from gcm_otel.cli.options import format_option
from gcm_otel.cli.output import print_json, print_table
from gcm_otel.client import Client, connect
from gcm_otel.command import MAX_OUTPUT
from gcm_otel.config.agent import default_state_dir
from gcm_otel.config.document import document_of, read_document
from gcm_otel.conventions import JOB_ID
from gcm_otel.errors import InputError
from gcm_otel.node import NodeIdentity, identify
from gcm_otel.text import unknown

_TYPES: dict[str, type[Check]] = {kind.__struct_config__.tag: kind for kind in get_args(AnyCheck)}
_DEFAULT = ("gpu", "infiniband")
_STYLES = {Verdict.PASS: "green", Verdict.FAIL: "red", Verdict.UNKNOWN: "magenta"}
_FILE = click.Path(path_type=Path)
_COUNT = click.IntRange(min=1)


class _WithProgram(click.Command):
    """Keeps what follows `--` apart from the checks' names."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        program = args[end + 1 :]
        rest = super().parse_args(ctx, args[:end])
        ctx.params["command"] = program or None
        return rest


class _Saved(Check, kw_only=True):
    """Judges a tool's saved output as `check` would judge the tool."""

    check: DcgmDiag | NcclTest
    output: str

    async def run(self, scene: Scene) -> list[CheckResult]:
        return self.check.judge(self.output)


@click.command("check", cls=_WithProgram)
@click.argument("names", nargs=-1, metavar="[NAME...] [-- COMMAND...]")
@click.option("-c", "--config", type=_FILE, metavar="FILE", help="A suite. NAMEs choose from it.")
@click.option("--expected-gpus", type=_COUNT, metavar="N", help="gpu: how many there should be.")
@click.option("--expected-rails", type=_COUNT, metavar="N", help="infiniband: how many must be up.")
@click.option(
    "--expected-port",
    "expected_ports",
    multiple=True,
    metavar="PORT",
    help="infiniband: a port that must be up. Repeat it for more.",
)
@click.option("--level", type=click.IntRange(1, 4), help="dcgm: how deep.  [default: 1]")
@click.option(
    "--min-bandwidth", type=float, metavar="GB/S", help="nccl: the bus bandwidth to reach."
)
@click.option("--device", metavar="KIND", help="sdc: cuda, or cpu for a trial.")
@click.option("--timeout", metavar="DURATION", help="For each check, such as 90s or 10m.")
@click.option(
    "--action",
    metavar="REPAIR",
    help="What a failure asks for: reboot, reprovision, migrate or none.",
)
@click.option("--set", "more", multiple=True, metavar="KEY=VALUE", help="Any other single setting.")
@click.option("--gpu", "gpus", multiple=True, metavar="UUID", help="Put load only on these GPUs.")
@click.option(
    "--from",
    "saved",
    type=click.File("rb"),
    metavar="FILE",
    help="dcgm, nccl: judge saved output, and report nothing.",
)
@click.option(
    "--root",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    default="/",
    help="Where the node's /dev, /proc and /sys are.  [default: /]",
)
@click.option("--strict", is_flag=True, help="A skipped test makes the whole unknown.")
@click.option(
    "--validation",
    is_flag=True,
    help="As the actuator's validation: unknown exits 75, and no repair is requested.",
)
@click.option(
    "--revalidate",
    metavar="HARDWARE_ID",
    help="On a strict pass, tell the actuator that this machine is sound.",
)
@click.option("--job", metavar="ID", help="The job that results are for. Default: SLURM_JOB_ID.")
@click.option("--no-report", is_flag=True, help="Only print the results.")
@click.option(
    "--request-repair",
    is_flag=True,
    help="Where no agent runs, ask the actuator for repairs as a detector.",
)
@click.option(
    "--node",
    metavar="NAME",
    envvar="SLURMD_NODENAME",
    help="Where no agent runs. Default: SLURMD_NODENAME, else the host name.",
)
@click.option("--cluster", metavar="NAME", help="Needless where the actuator has only one.")
@click.option("--endpoint", metavar="URL", help="The actuator. Default: GCM_OTEL_ENDPOINT.")
@click.option("--token-file", type=_FILE, metavar="FILE", help="Default: GCM_OTEL_TOKEN.")
@click.option("--ca-file", type=_FILE, metavar="FILE", help="PEM certificates to trust.")
@format_option
def command(
    *,
    names: Sequence[str],
    config: Path | None,
    more: Sequence[str],
    gpus: tuple[str, ...],
    saved: IO[bytes] | None,
    root: Path,
    strict: bool,
    validation: bool,
    revalidate: str | None,
    job: str | None,
    no_report: bool,
    request_repair: bool,
    node: str | None,
    cluster: str | None,
    endpoint: str | None,
    token_file: Path | None,
    ca_file: Path | None,
    output: str,
    **options: Any,
) -> int:
    """Check this node: gpu, infiniband, dcgm, nccl, sdc or command.

    With no NAME it runs gpu and infiniband, which put no load on the node. Exits 0 if all passed,
    2 for a failure that asks for a repair, 1 for any other failure, for unknown or if nothing
    passed, and 3 for bad usage.

    \b
      gcm-otel check dcgm --level 2
      gcm-otel check nccl --min-bandwidth 200 -- all_reduce_perf -g 8 -b 1G -e 1G
      gcm-otel check -c suite.yaml
    """
    if saved and (revalidate is not None or request_repair or validation):
        raise InputError("saved output says nothing of the node now, so --from only prints")
    if request_repair and (no_report or validation):
        raise InputError("--request-repair does not go with --no-report or --validation")
    if revalidate == "" or not all(gpu.startswith("GPU-") and "," not in gpu for gpu in gpus):
        raise InputError("--revalidate takes a hardware id, and each --gpu one UUID (GPU-...)")
    if revalidate and gpus:
        raise InputError("--gpu leaves the other GPUs untested, so it re-validates no machine")
    settings = {key: value for key, value in options.items() if value not in (None, ())}
    settings |= dict(map(_setting, more))
    if saved and config is None and tuple(names) == ("nccl",):
        settings.setdefault("command", ["nccl-tests"])
    checks = _of_suite(config, names, settings) if config else _of_options(names, settings)
    on_cpu = any(isinstance(check, SdcScreen) and check.device == "cpu" for check in checks)
    if on_cpu and revalidate:
        raise InputError("sdc on the CPU says nothing of the GPUs, so it re-validates no machine")
    job = job or os.environ.get("SLURM_JOB_ID")
    scene = Scene(root.absolute(), default_state_dir(), gpus or None, {JOB_ID: job} if job else {})
    if saved:
        return _show(asyncio.run(run_check(_saved(checks, saved), scene)), output, strict)

    # Before the checks, so that a missing token does not waste an hour of them.
    client = connect(endpoint, None, token_file, ca_file) if revalidate or request_repair else None
    try:
        results = asyncio.run(run_suite(checks, scene))
    except asyncio.CancelledError:
        click.echo("gcm-otel: stopped by a signal before the checks ended", err=True)
        return CANNOT_TELL if validation else 1
    strict = strict or bool(revalidate)
    identity = identify(scene.root, node, cluster or "default")
    try:
        status = _show(results, output, strict)
    finally:  # A closed pipe must not lose a failure.
        if not no_report:
            told = (
                [msgspec.structs.replace(r, action=None) for r in results]
                if validation
                else results
            )
            _report(told, scene, identity, client if request_repair else None, cluster)
    if client and revalidate and status == 0:
        passed = ", ".join(check.title for check in checks)
        reason = f"gcm-otel check passed on {identity.name}: {passed}"[:2000]
        body = {"cluster": client.cluster(cluster), "hardware_id": revalidate, "reason": reason}
        client.call("POST", "/v1/machines/revalidate", dict[str, Any], body)
        reporting.log.info("%s is re-validated", revalidate)
    return CANNOT_TELL if validation and overall(results, strict) is Verdict.UNKNOWN else status


def _setting(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise InputError(f'--set takes KEY=VALUE, not "{text}"')
    return key, value


def _of_options(names: Sequence[str], settings: Mapping[str, Any]) -> Sequence[Check]:
    """Each setting goes to the checks that have it."""
    entries = []
    for name in dict.fromkeys(names or _DEFAULT):
        if name not in _TYPES:
            raise InputError(unknown("check", name, _TYPES))
        own = {key: settings[key] for key in _TYPES[name].__struct_fields__ if key in settings}
        if name in ("nccl", "command") and "command" not in own:
            raise InputError(f"{name} needs a program to run: put it after --")
        entries.append({"type": name, **own})
    takers = {key: [entry["type"] for entry in entries if key in entry] for key in settings}
    if idle := [key for key, types in takers.items() if not types]:
        raise InputError(f'"{idle[0]}" is no setting of {" or ".join(names or _DEFAULT)}')
    if len(runners := takers.get("command", [])) > 1:
        raise InputError(f"{' and '.join(runners)} cannot share one command: write a suite")
    suite: Suite = document_of({"checks": entries}, "options").decode(Suite)
    return suite.checks


def _of_suite(file: Path, names: Sequence[str], settings: Mapping[str, Any]) -> Sequence[Check]:
    if settings:
        raise InputError(f'with a suite, set "{next(iter(settings))}" in its file')
    suite: Suite = read_document(file).decode(Suite)
    titles = [check.title for check in suite.checks]
    for name in names:
        if name not in titles:
            raise InputError(f"{file}: {unknown('check', name, titles)}")
    return [check for check in suite.checks if not names or check.title in names]


def _saved(checks: Sequence[Check], file: IO[bytes]) -> Check:
    if len(checks) != 1 or not isinstance(check := checks[0], DcgmDiag | NcclTest):
        raise InputError("--from takes the output of one check: name dcgm or nccl")
    if len(data := file.read(MAX_OUTPUT + 1)) > MAX_OUTPUT:
        raise InputError(f"--from takes {MAX_OUTPUT >> 20} MiB at most")
    text = data.decode(errors="replace")
    return _Saved(name=check.title, action=check.action, check=check, output=text)


def _show(results: Sequence[CheckResult], output: str, strict: bool) -> int:
    """Returns the exit status."""
    verdict = overall(results, strict)
    if output == "json":
        for result in results:
            print_json(result)
    else:
        rows = (
            (r.check, r.result, r.pci or r.device, r.action, f"{r.duration:.1f}s", r.summary)
            for r in results
        )
        print_table(["check", "result", "device", "repair", "took", "summary"], rows)
        counts = ", ".join(f"{k}: {n}" for k, n in Counter(r.result for r in results).items())
        click.echo(f"\n{click.style(verdict, _STYLES[verdict], bold=True)} ({counts})")
    sys.stdout.flush()
    return 2 if any(r.action for r in results) else int(verdict is not Verdict.PASS)


def _report(
    results: Sequence[CheckResult],
    scene: Scene,
    node: NodeIdentity,
    client: Client | None,
    cluster: str | None,
) -> None:
    if reporting.tell_agent(scene.state_dir, results, scene.job):
        return
    if client and any(result.action for result in results):
        try:
            node = replace(node, cluster=cluster or client.cluster())
        except InputError as error:
            reporting.log.warning("no repair was requested: %s", error)
        else:
            reporting.request_repairs(client, node, results, scene.job)
    asyncio.run(reporting.export(node, results, scene.job))
