"""How many cores this process should keep busy."""

from __future__ import annotations

import os

# Where MPICH, Open MPI and MVAPICH say how many ranks of the job they started on this machine.
_LOCAL_RANKS = ("MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE", "MV2_COMM_WORLD_LOCAL_SIZE")


def fair_share() -> int:
    """The cores that it may use. As one of several ranks, no more than its part of those that their launcher has."""
    ranks = next((int(os.environ[name]) for name in _LOCAL_RANKS if name in os.environ), 1)
    return _cores_of(0) if ranks == 1 else max(1, min(_cores_of(0), _cores_of(os.getppid()) // ranks))


def _cores_of(process: int) -> int:
    return len(os.sched_getaffinity(process)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
