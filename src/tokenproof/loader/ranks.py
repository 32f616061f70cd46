"""Finds this process's rank and the world size."""

import os
import sys

from tokenproof.base.arguments import bad_argument
from tokenproof.base.findings import Error

# The variables with the rank and the world size. Where launchers nest, the inner one comes first.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)


def rank_from_environment() -> tuple[int, int]:
    """The rank and the world size: torch's, else the launcher's, else 0 and 1."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    given = os.environ
    rank_name, size_name = _launcher()
    rank, size = given.get(rank_name), given.get(size_name)
    if rank is None and size is None:
        return 0, 1
    rank, size = rank or "", size or ""
    # Scripts often export WORLD_SIZE for torch, and leave the rank to the launcher.
    is_agreed = given.get("WORLD_SIZE", size) == size
    if not (rank.isdecimal() and size.isdecimal() and int(rank) < int(size) and is_agreed):
        names = dict.fromkeys([rank_name, size_name, "WORLD_SIZE"])
        values = " and ".join(f"{name}={given.get(name, '')!r}" for name in names)
        hint = "Set RANK and WORLD_SIZE, or pass rank= and world_size= as numbers."
        raise bad_argument(f"{values} are no rank and world size.", hint)
    return int(rank), int(size)


def _launcher() -> tuple[str, str]:
    given = os.environ
    # A Slurm batch script without srun is one process, whatever SLURM_NTASKS says.
    is_in_step = "SLURM_STEP_ID" in given or "SLURM_STEPID" in given
    is_script = "SLURM_JOB_ID" in given and not is_in_step and given.get("SLURM_PROCID") == "0"
    for rank_name, size_name in _LAUNCHERS:
        if size_name == "SLURM_NTASKS" and is_script:
            continue
        if rank_name in given and (size_name in given or rank_name == "RANK"):
            return rank_name, size_name
    return _LAUNCHERS[0]


def require_alone() -> None:
    """Raise if several processes run. Without a rank, they would all get the same batches."""
    try:
        size = rank_from_environment()[1]
    except Error:  # The variables are incomplete, but a world size may still be set.
        counts = (os.environ.get(name, "") for _, name in _LAUNCHERS[:-1])
        size = max(map(int, filter(str.isdecimal, counts)), default=1)
    if size > 1:
        raise Error(
            "rank-missing",
            f"This is one of {size} processes, but load() knew no rank, so all would get the same "
            "batches.",
            hint='Pass rank="env" once the processes are set up, or rank= and world_size=. If '
            "equal batches are meant, as under tensor parallelism, pass rank=0.",
        )
