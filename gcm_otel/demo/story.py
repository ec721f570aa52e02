"""What the demo does to its node. All that it prints of the result is read back."""

import textwrap
from pathlib import Path

import click

from gcm_otel.actuator.views import RepairView, repair_view
from gcm_otel.demo.rig import Rig, rig
from gcm_otel.events import Health


async def play(folder: Path, narrate: bool) -> list[RepairView]:
    """Returns the repairs that the actuator holds at the end."""
    async with rig(folder) as demo:
        node, board, told = demo.node, demo.agent.pipelines.board, set[str]()

        async def scene(title: str) -> None:
            if narrate:
                click.secho(f"\n{title}", bold=True)
                await _show(demo, told)

        await demo.until("a reading", lambda _: board.health(node.name) is Health.HEALTHY)
        await scene(
            f"A SIMULATED node with 8 GPUs and 8 rails reports to an actuator at {demo.url}"
        )

        node.log_xid(3, 31, "Ch 00000008, intr 00000000. MMU Fault: ENGINE GRAPHICS")
        await demo.until("an alert", lambda _: board.alerts())
        await scene("A job's own bug raises Xid 31 on GPU 3")

        for _ in range(1000):
            node.log_xid(4, 119, "Timeout after 6s of waiting for RPC response from GPU4 GSP!")
        node.log_xid(
            4, 154, "GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)"
        )
        await demo.until(
            "a repair", lambda repairs: repairs and any(a.count == 1000 for a in board.alerts())
        )
        await scene("GPU 4's firmware hangs, and the kernel logs Xid 119 a thousand times")

        node.set_rail(5, up=False)
        await demo.until("a second fault", lambda repairs: len(repairs[0].faults) > 1)
        await scene("InfiniBand rail mlx5_5 goes down")
        return [repair_view(repair) for repair in await demo.repairs()]


async def _show(demo: Rig, told: set[str]) -> None:
    report = demo.agent.report()
    for alert in report.alerts:
        if alert.id not in told:
            told.add(alert.id)
            _line(
                "alert", f"{alert.alert}, {alert.class_}, count {alert.count}. {alert.description}"
            )
    _line("node", report.health.replace("_", " "))
    repairs = await demo.repairs()
    for repair in repairs:
        causes = " and ".join(fault.check for fault in repair.faults)
        _line(
            "actuator", f"{repair.id}: {repair.action} {repair.node}, {repair.state}, for {causes}"
        )
    if not repairs:
        _line("actuator", "no repair")


def _line(label: str, text: str) -> None:
    click.echo(textwrap.fill(text, 100, initial_indent=f"  {label:10}", subsequent_indent=" " * 12))
