#!/bin/sh
# Tells the agent that a job has ended. In slurm.conf: Epilog=/etc/slurm/epilog.sh
# It always exits 0, since an epilog that fails drains the node.
PATH=/usr/bin:/bin
folder=${GCM_OTEL_JOBS_DIR:-/run/gcm-otel/jobs}

[ -n "$SLURM_JOB_ID" ] && rm -f "$folder/$SLURM_JOB_ID"
exit 0
