"""Which of several processes this is."""

import os
import sys
import warnings

from tokenproof.core.arguments import bad_argument


def rank_from_environment() -> tuple[int, int]:
    """The rank and the world size: torch's, else torchrun's, else Slurm's, else 0 and 1."""
    if known := _of_torch():
        return known
    given = os.environ
    names = ("RANK", "WORLD_SIZE")
    # A batch script without srun is one process, however many tasks it has asked for.
    is_script = "SLURM_JOB_ID" in given and not {"SLURM_STEP_ID", "SLURM_STEPID"} & given.keys()
    if not given.keys() & names and "SLURM_PROCID" in given:
        tasks = "SLURM_STEP_NUM_TASKS" if "SLURM_STEP_NUM_TASKS" in given else "SLURM_NTASKS"
        if not (is_script and tasks == "SLURM_NTASKS" and given["SLURM_PROCID"] == "0"):
            names = "SLURM_PROCID", tasks
    if not given.keys() & names:
        return 0, 1
    rank, size = (given.get(name, "") for name in names)
    if not (rank.isdecimal() and size.isdecimal() and int(rank) < int(size)):
        cause = f"{names[0]}={rank!r} and {names[1]}={size!r} are no rank and world size."
        raise bad_argument(cause, "Set both, or pass rank= and world_size= as numbers.")
    return int(rank), int(size)


def warn_if_one_of_several(world_size: int) -> None:
    counts = [os.environ.get(name, "") for name in ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS")]
    size = max(world_size, *map(int, filter(str.isdecimal, counts)), (_of_torch() or (0, 1))[1])
    if size > 1:
        message = (
            f"This is one of {size} processes, but load() was given no rank, so all get the same "
            'batches. Pass rank="env", or rank= and world_size=, or rank=0 if that is meant.'
        )
        warnings.warn(message, stacklevel=4)


def _of_torch() -> tuple[int, int] | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None
