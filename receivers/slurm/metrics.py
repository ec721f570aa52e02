"""The metrics of a Slurm cluster."""

from gcm_otel.conventions import NODE
from gcm_otel.signals import Kind, Metric

STATE = "gcm.slurm.state"
PARTITION = "gcm.slurm.partition"
"""Not `gcm.job.partition`, which names a workload and is no part of a series' identity."""

NODE_UNAVAILABLE = Metric(
    "gcm.slurm.node.unavailable",
    Kind.UPDOWN,
    "1",
    "1 while a node is down, drained, draining, failed or not responding.",
    (NODE,),
)
NODE_STATE = Metric(
    "gcm.slurm.node.state",
    Kind.UPDOWN,
    "1",
    "Present, as 1, for the state of a node that is out of service or in an unknown state.",
    (NODE, STATE),
)
NODES = Metric("gcm.slurm.nodes", Kind.UPDOWN, "{node}", "Nodes, by state.", (STATE,))
GPUS = Metric(
    "gcm.slurm.gpus",
    Kind.UPDOWN,
    "{gpu}",
    "GPUs that are `idle`, `allocated` or `unavailable`.",
    (STATE,),
)
JOBS = Metric(
    "gcm.slurm.jobs",
    Kind.UPDOWN,
    "{job}",
    "Jobs and array tasks that are `pending`, `running`, `suspended`, `completing` or `other`.",
    (PARTITION, STATE),
)
QUEUE_GPUS = Metric(
    "gcm.slurm.queue.gpus", Kind.UPDOWN, "{gpu}", "GPUs that pending jobs ask for.", (PARTITION,)
)
QUEUE_WAIT = Metric(
    "gcm.slurm.queue.wait",
    Kind.GAUGE,
    "s",
    "The `median` and `max` wait so far of pending jobs that are free to start.",
    (PARTITION, "gcm.statistic"),
)
ALL = (NODE_UNAVAILABLE, NODE_STATE, NODES, GPUS, JOBS, QUEUE_GPUS, QUEUE_WAIT)
