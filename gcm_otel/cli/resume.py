"""`gcm-otel resume`."""

import click

from gcm_otel.cli.breaker import flip
from gcm_otel.cli.remote import reason_option, remote
from gcm_otel.client import Client


@click.command("resume")
@reason_option
@remote
def command(client: Client, cluster: str | None, output: str, reason: str) -> None:
    """Let a paused cluster's repairs go on."""
    flip(client, [client.cluster(cluster)], output, reason, "resume")
