"""Answers the hooks, and takes the results of `gcm-otel check`.

A hook's one argument is its `KEY=VALUE` lines in hex. The answer's lines are `wait SECONDS`,
`say TEXT` and, last, `pass` or `fail`.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import Literal

from gcm_otel import conventions as hw
from gcm_otel import jobfiles
from gcm_otel.checks.base import CONFIGURATION, CheckResult, Verdict
from gcm_otel.checks.hook_note import HookFailure
from gcm_otel.component import Context
from gcm_otel.config.agent import AgentConfig
from gcm_otel.errors import explain
from gcm_otel.registry import Role
from gcm_otel.runtime.pipelines import Pipelines
from gcm_otel.runtime.state import ComponentState
from gcm_otel.signals import Batch, Event
from gcm_otel.text import printable

from . import outage
from .epilog import Epilog, time_needed
from .jobs import Job, Jobs
from .prolog import fitness
from .readings import Readings
from .results import Submission, event_of
from .standing import Standing

log = logging.getLogger(__name__)

SETTLE = 2.5
"""How long a prolog waits for an agent's first readings. The hook itself waits five seconds."""
_SLACK = 15.0
_MAX_CAUSE = 400


class Hooks:
    def __init__(self, config: AgentConfig, pipelines: Pipelines, state: ComponentState) -> None:
        self._config, self._pipelines = config.service.hooks, pipelines
        self._state_dir, self._jobs_dir = config.state_dir, _jobs_dir(config)
        self._context = context = Context(
            pipelines.node,
            "hooks",
            state,
            gpus=pipelines.gpus,
            board=pipelines.board,
            exchange=pipelines.exchange,
        )
        has_actuator = any(name.partition("/")[0] == "actuator" for name in pipelines.deliveries)
        self._standing = Standing(self._config, context, has_actuator)
        self._jobs = Jobs(context)
        self._readings = Readings(pipelines, self._config.stale_after, self._jobs.witness)
        self._left: str | None = None
        self._epilogs: set[asyncio.Task[None]] = set()
        self._offer()

    def tick(self) -> None:
        self._catch_up()
        self._offer()
        unavailable = "run" if self._standing.report_only() else self._config.unavailable
        if unavailable != self._left:
            try:
                outage.leave_settings(self._state_dir, unavailable, self._jobs_dir)
                self._left = unavailable
            except OSError as error:  # The store reports a state folder that cannot be written.
                log.debug("cannot leave the hooks' settings: %s", explain(error))

    async def close(self) -> None:
        """A diagnostic must not outlive the agent that knows whose the GPUs are."""
        for task in self._epilogs:
            task.cancel()
        if self._epilogs:
            await asyncio.wait(self._epilogs, timeout=2)

    async def prolog(self, arguments: list[str]) -> AsyncIterator[bytes]:
        started, job = time.monotonic(), Job(variables=_variables(arguments))
        await self._readings.settle(SETTLE)
        results = fitness(self._config, self._pipelines, self._readings)
        causes = [result for result in results if result.result is Verdict.FAIL]
        if not causes and self._config.unavailable == "fail":
            causes = [result for result in results if result.result is Verdict.UNKNOWN]
        job.refused = bool(causes) and not self._standing.report_only()
        self._jobs.begin(job, self._readings)
        if not job.refused:
            try:
                jobfiles.write(job.variables, self._jobs_dir)
            except OSError as error:
                yield _say(f"cannot record the job's GPUs: {explain(error)}")
        yield await self._answer("prolog", job, results, causes, started)

    async def epilog(self, arguments: list[str]) -> AsyncIterator[bytes]:
        started, job = time.monotonic(), self._jobs.find(_variables(arguments))
        yield f"wait {time_needed(self._config) + _SLACK}\n".encode()
        results: list[CheckResult] = []
        task = asyncio.create_task(self._examine(job, results))
        self._epilogs.add(task)
        try:
            await asyncio.wait([task], timeout=time_needed(self._config) + _SLACK / 2)
            if not task.done() or task.cancelled() or task.exception():
                error = None if not task.done() or task.cancelled() else task.exception()
                summary = f"The checks were cut short: {explain(error) if error else 'no time'}"
                results.append(CheckResult(check="damage", result=Verdict.UNKNOWN, summary=summary))
            # A mistake in the set-up is the same on every node, and must not drain them all.
            faults = (result for result in results if not result.evidence.get(CONFIGURATION))
            causes = [result for result in faults if result.result is Verdict.FAIL]
            answer = await self._answer("epilog", job, results, causes, started)
        finally:
            task.cancel()
            self._epilogs.discard(task)
            self._jobs.end(job.id)
        try:
            jobfiles.remove(job.variables, self._jobs_dir)
        except OSError as error:
            yield _say(f"cannot remove the job's file: {explain(error)}")
        yield answer

    async def results(self, arguments: list[str]) -> AsyncIterator[bytes]:
        try:
            (text,) = arguments
            submission = Submission.parse(text)
        except ValueError as error:
            yield f"bad results: {printable(str(error))}\n".encode()
            return
        self._emit(self._events(submission.results, submission.job))
        await self._context.state.synced()
        yield b"ok\n"

    async def _examine(self, job: Job, results: list[CheckResult]) -> None:
        """Fills `results`, so that what was found outlasts a diagnostic that is cut short."""
        epilog = Epilog(self._config, self._context, self._readings, self._jobs, job)
        results += await epilog.inspect()
        after_fault = any(result.result is Verdict.FAIL for result in results)
        results += await epilog.diagnose(self._state_dir, after_fault)

    async def _answer(
        self,
        hook: Literal["prolog", "epilog"],
        job: Job,
        results: list[CheckResult],
        causes: list[CheckResult],
        started: float,
    ) -> bytes:
        for result in results:
            result.occasion = hook
            result.duration = result.duration or round(time.monotonic() - started, 4)
        excuse = self._standing.report_only()
        fails = bool(causes) and not excuse
        self._emit(self._events(results, job.attributes()))
        lines = [
            _say(f"{result.check}: {result.result}: {result.summary}")
            for result in results
            if result.result in (Verdict.FAIL, Verdict.UNKNOWN)
        ]
        if fails:
            cause = printable(causes[0].summary)[:_MAX_CAUSE]
            log.warning("the %s of job %s fails: %s", hook, job.id, cause)
            failure = HookFailure(hook=hook, job=job.id, failed_ns=time.time_ns(), cause=cause)
            self._standing.record(failure)
            self._offer()
            await self._context.state.synced()  # Or a crash would leave a drain that is no one's.
        elif causes:
            lines.append(_say(f"only reporting this, since {excuse}"))
        return b"".join(lines) + (b"fail\n" if fails else b"pass\n")

    def _offer(self) -> None:
        passes = self._standing.has_failures and all(
            result.result in (Verdict.PASS, Verdict.SKIPPED)
            for result in fitness(self._config, self._pipelines, self._readings)
        )
        self._standing.offer(passes)

    def _catch_up(self) -> None:
        """Report the runs of the hooks that got no answer."""
        events = []
        for at, hook, job_id, failed, cause in outage.take_missed(self._state_dir):
            summary = f"The agent did not answer the {hook} of job {job_id}: {cause}."
            if failed:
                failure = HookFailure(hook=hook, job=job_id, failed_ns=at, cause=summary)
                self._standing.record(failure)
            if failed or hook == "epilog":
                self._jobs.end(job_id, before_ns=at)
            result = CheckResult(check="agent", result=Verdict.UNKNOWN, summary=summary)
            result.occasion, result.evidence = hook, {"refused": failed}
            events.append(event_of(result, {hw.JOB_ID: job_id}, self._context, at))
        if events:
            self._emit(events)

    def _events(self, results: list[CheckResult], job: Mapping[str, str]) -> list[Event]:
        return [event_of(result, job, self._context, time.time_ns()) for result in results]

    def _emit(self, events: list[Event]) -> None:
        self._pipelines.broadcast(Batch("checks", events=events))


def _variables(arguments: list[str]) -> dict[str, str]:
    """Raises `ValueError`."""
    (text,) = arguments
    variables = jobfiles.parse(bytes.fromhex(text))
    if not jobfiles.NAME.fullmatch(variables.get("SLURM_JOB_ID", "")):
        raise ValueError("SLURM_JOB_ID is not a job's id")
    return variables


def _say(text: str) -> bytes:
    return f"say {printable(text)}\n".encode()


def _jobs_dir(config: AgentConfig) -> Path:
    """Where the `jobs` processor looks."""
    for name, spec in config.components[Role.PROCESSOR].items():
        if name.partition("/")[0] == "jobs" and (path := getattr(spec.settings, "prolog_dir", "")):
            return Path(path)
    return config.service.root / jobfiles.FOLDER.relative_to("/")
