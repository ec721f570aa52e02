"""The small notations that Slurm uses in text and in JSON alike. Bad ones raise `ValueError`."""

import re


def gpus_in_gres(gres: str) -> int:
    """The GPUs in `gpu:h100:2(IDX:0,3),gpu:h200:4,shard:8` or in `gres/gpu:2`."""
    total = 0
    for item in re.sub(r"\([^)]*\)", "", gres).split(","):
        name, *rest = re.split("[:=]", re.sub("^gres[:/]", "", item))
        if name == "gpu":
            total += int(rest[-1]) if rest and rest[-1].isdecimal() else 1
    return total


def gpus_in_tres(tres: str) -> int | None:
    """The GPUs in `cpu=2,gres/gpu=8,gres/gpu:h100=8`, where the typed counts repeat the total."""
    counts = dict(re.findall(r"(?:^|,)gres/gpu(:[^=,]*)?=(\d+)", tres))
    return int(counts.get("") or sum(map(int, counts.values()))) if counts else None


def gpus_of_job(tres: str, per_job: str, per_node: str, nodes: int) -> int | None:
    """TRES has GPUs only where the site lists them in AccountingStorageTRES."""
    return gpus_in_tres(tres) or gpus_in_gres(per_job) or gpus_in_gres(per_node) * nodes or None


def count_tasks(tasks: str) -> int:
    """The size of an array's `0-9:2,15%4`."""
    total = 0
    for item in tasks.partition("%")[0].split(","):
        match = re.fullmatch(r"(\d+)(?:-(\d+)(?::([1-9]\d*))?)?", item)
        if match is None:
            raise ValueError(f'"{tasks[:80]}" is not a list of array tasks')
        total += (int(match[2] or match[1]) - int(match[1])) // int(match[3] or 1) + 1
    return total
