"""`gcm-otel pause`."""

import click

from gcm_otel.cli.breaker import flip
from gcm_otel.cli.remote import reason_option, remote
from gcm_otel.client import Client


@click.command("pause")
@reason_option
@click.option("--all", "everywhere", is_flag=True, help="Pause every cluster.")
@remote
def command(
    client: Client, cluster: str | None, output: str, reason: str, everywhere: bool
) -> None:
    """Pause a cluster's repairs.

    Those that have acted are still validated and rejoin.
    """
    names = [c.name for c in client.clusters()] if everywhere else [client.cluster(cluster)]
    flip(client, names, output, reason, "pause")
