#!/bin/sh
# Tells the agent which GPUs a job has. In slurm.conf: Prolog=/etc/slurm/prolog.sh
# It always exits 0, since a prolog that fails drains the node.
PATH=/usr/bin:/bin
folder=${GCM_OTEL_JOBS_DIR:-/run/gcm-otel/jobs}

[ -n "$SLURM_JOB_ID" ] && [ -n "$SLURM_JOB_GPUS$CUDA_VISIBLE_DEVICES" ] || exit 0
umask 022
# The rename keeps the agent from reading half a file.
mkdir -p "$folder" && printf '%s\n' \
    "SLURM_JOB_ID=$SLURM_JOB_ID" \
    "SLURM_JOB_USER=$SLURM_JOB_USER" \
    "SLURM_JOB_ACCOUNT=$SLURM_JOB_ACCOUNT" \
    "SLURM_JOB_PARTITION=$SLURM_JOB_PARTITION" \
    "SLURM_ARRAY_JOB_ID=$SLURM_ARRAY_JOB_ID" \
    "SLURM_ARRAY_TASK_ID=$SLURM_ARRAY_TASK_ID" \
    "SLURM_JOB_GPUS=$SLURM_JOB_GPUS" \
    "CUDA_VISIBLE_DEVICES=$CUDA_VISIBLE_DEVICES" \
    >"$folder/.$SLURM_JOB_ID" && mv -f "$folder/.$SLURM_JOB_ID" "$folder/$SLURM_JOB_ID"
exit 0
