"""The batch script of a subtask."""

import secrets
import shlex
from collections.abc import Mapping, Sequence

STARTED = "gcm-otel: started on every node"
"""A job that ends before it has printed this says nothing about its nodes."""

# The script runs on the job's first node, as does rank 0.
_RENDEZVOUS = r"""
MASTER_ADDR=$(scontrol show node "$SLURMD_NODENAME" | sed -n 's/^ *NodeAddr=\([^ ]*\).*/\1/p')
export MASTER_ADDR="${MASTER_ADDR:-$SLURMD_NODENAME}"
export MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))
export WORLD_SIZE="$SLURM_NTASKS" NNODES="$SLURM_JOB_NUM_NODES" SLURM_EXPORT_ENV=ALL
"""
_RANKS = 'export RANK="$SLURM_PROCID" LOCAL_RANK="$SLURM_LOCALID" NODE_RANK="$SLURM_NODEID"'
_FOUND = (
    'command -v "$GCM_BISECT_WORD_1" > /dev/null || '
    '{ echo "$SLURMD_NODENAME has no program $GCM_BISECT_WORD_1"; exit 127; }'
)


def _opening(shell: str, variables: Mapping[str, str], bin_dir: str | None) -> str:
    lines = [f"#!{shell}", *(f"export {k}={shlex.quote(v)}" for k, v in variables.items())]
    if bin_dir:
        lines.append(f'PATH="$PATH":{shlex.quote(bin_dir)}')
    return "\n".join(lines) + _RENDEZVOUS


def _launch_check(test: str) -> str:
    """A first step, since on most nodes the prolog does not run before one."""
    return f"srun /bin/sh -c {shlex.quote(test)} || exit\necho {shlex.quote(STARTED)}\n"


def for_command(
    command: Sequence[str], variables: Mapping[str, str], bin_dir: str | None
) -> tuple[str, list[str]]:
    """A script and its arguments.

    The words travel as arguments and then as variables, so no shell parses them, and neither
    does srun, which would take a lone `:` for the start of another job.
    """
    numbers = range(1, len(command) + 1)
    script = _opening("/bin/sh", variables, bin_dir)
    script += "".join(f'export GCM_BISECT_WORD_{n}="${{{n}#=}}"\n' for n in numbers)
    words = " ".join(f'"$GCM_BISECT_WORD_{n}"' for n in numbers)
    # A hung task ignores SIGTERM, and would hold its nodes for the whole of KillWait.
    task = f"{_RANKS}; trap 'kill -KILL 0' TERM; (exec {words}) & wait $!"
    script += _launch_check(_FOUND)
    script += f"exec srun --kill-on-bad-exit=1 /bin/sh -c {shlex.quote(task)}\n"
    return script, [f"={word}" for word in command]


def for_rerun(theirs: str, folder: str, variables: Mapping[str, str], bin_dir: str | None) -> str:
    """Their script lies inside ours, so that sbatch, which may be root's, obeys none of it."""
    interpreter = shlex.join(theirs.partition("\n")[0][2:].strip().split(maxsplit=1))
    end = f"END_{secrets.token_hex(16)}"
    return (
        _opening("/bin/bash -l", variables, bin_dir)
        + f'cd {shlex.quote(folder)} || exit\nexport SLURM_SUBMIT_DIR="$PWD"\n'
        + "script=$(mktemp) || exit\ntrap 'rm -f \"$script\"' EXIT\n"
        + f"cat > \"$script\" <<'{end}' || exit\n{theirs}\n{end}\n"
        + _launch_check("true")
        + f'{interpreter} "$script"\n'
    )
