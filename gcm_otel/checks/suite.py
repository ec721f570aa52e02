"""Suites: checks in YAML, run in the order in which they stand."""

import asyncio
import signal
from collections.abc import Sequence

from gcm_otel.config import SettingError, Settings

from .base import Check, CheckResult, Scene
from .command import SiteCommand
from .dcgm import DcgmDiag
from .devices import GpuCheck, InfinibandCheck
from .nccl import NcclTest
from .runner import REAP_SECONDS, run_check
from .sdc import SdcScreen

AnyCheck = GpuCheck | InfinibandCheck | DcgmDiag | NcclTest | SdcScreen | SiteCommand


class Suite(Settings, kw_only=True):
    checks: list[AnyCheck]
    """Each has a `type`. They run one at a time, so that none disturbs another's figures."""

    def __post_init__(self) -> None:
        if not self.checks:
            raise SettingError("list at least one check", "checks")
        titles = [check.title for check in self.checks]
        for index, check in enumerate(self.checks):
            if check.title in titles[:index]:
                problem = f'two checks are called "{check.title}": give each a name of its own'
                raise SettingError(problem, "checks", index)
            if check.timeout <= 0:
                raise SettingError("must be more than zero", "checks", index, "timeout")


async def run_suite(checks: Sequence[Check], scene: Scene) -> list[CheckResult]:
    """For a process's main task. SIGTERM cancels it, so that no tool keeps loading the GPUs."""
    task = asyncio.current_task()
    assert task is not None
    for number in (signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    try:
        return [result for check in checks for result in await run_check(check, scene)]
    except asyncio.CancelledError:
        await asyncio.sleep(REAP_SECONDS)
        raise
