"""The ranks of an MPI job, and the exchanges of plain arrays between them. Nothing else touches mpi4py.

Ranks first tell each other which exchange they have come to, so that a disagreement is an error on all of them
rather than garbage or a hang. Every wait gives the core away and answers Ctrl-C, which MPI's own do not.
"""

from __future__ import annotations

import atexit
import functools
import os
import pickle
import signal
import sys
import time
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..cores import fair_share

_ANNOUNCEMENT = np.dtype([("checksum", np.uint32), ("flag", bool), ("text", "S251")])
_ENDED = "the end of its program"
_PATIENCE = 0.002  # seconds for which a rank looks out for the others without sleeping
_JOB_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")
_BLAS_SETTINGS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


class RankError(RuntimeError):
    """The ranks have come to different collectives, or one of them has ended."""


class Group:
    """Some of the job's ranks, in ascending order. All of them make the same calls in the same order."""

    def __init__(self, communicator: Any, ranks: tuple[int, ...]) -> None:
        self.communicator, self.ranks, self.position = communicator, ranks, communicator.rank
        self.meetings = 0  # so far, which is the same number on every rank
        self.final_error: str | None = None  # once a rank has ended, there is no more meeting it

    def meet(self, purpose: str, flag: bool = False) -> bool:
        """Wait until all have come with the same `purpose`, and say whether any raised its `flag`."""
        if self.final_error:
            raise RankError(self.final_error)
        request, heard = self.announce(purpose, flag)
        _wait([request], may_be_long=True)
        self.meetings += 1
        if len(set(heard["checksum"].tolist())) > 1:
            raise self._disagreement([text.decode(errors="replace") for text in heard["text"]])
        return bool(heard["flag"].any())

    def announce(self, purpose: str, flag: bool = False) -> tuple[Any, Any]:
        """A request, and the array that will hold everyone's announcements once it is complete."""
        heard, text = np.zeros(len(self.ranks), _ANNOUNCEMENT), purpose.encode()
        heard[self.position] = zlib.crc32(text), flag, text
        return self.communicator.Iallgather(_mpi().IN_PLACE, _bytes(heard)), heard

    def _disagreement(self, purposes: Sequence[str]) -> RankError:
        lines = [f"  rank {rank} is at {purpose}" for rank, purpose in zip(self.ranks, purposes, strict=True)]
        cure = "Cure: have every rank call the same collectives, in the same order, on the same shapes and dtypes."
        if any("gradient" in purpose for purpose in purposes):
            cure += " A backward pass that goes through a collective or a DataParallel must do so on every rank."
        message = "\n".join(["The ranks disagree about what comes next:", *lines, cure])
        self.final_error = message if _ENDED in purposes else None
        return RankError(message)

    # The exchanges below follow a meeting, at which the ranks have agreed on shapes and dtypes.

    def gather(self, x: Any) -> Any:
        """Everyone's `x`, stacked."""
        stacked = np.empty((len(self.ranks), *x.shape), x.dtype)
        stacked[self.position] = x
        _wait([self.communicator.Iallgather(_mpi().IN_PLACE, _bytes(stacked))])
        return stacked

    def gather_objects(self, value: Any) -> list[Any]:
        data = np.frombuffer(pickle.dumps(value), np.uint8)
        longest = self.gather(np.int64(len(data))).max()
        return [pickle.loads(row) for row in self.gather(np.pad(data, (0, longest - len(data))))]

    def broadcast(self, x: Any, source: int) -> Any:
        data = np.array(x, order="C")
        _wait([self.communicator.Ibcast(_bytes(data), self.ranks.index(source))])
        return data

    def reduce(self, x: Any, ufunc: np.ufunc = np.add) -> Any:
        """What NumPy gives for everyone's `x`. MPI does the sums that it has the types for."""
        if ufunc is not np.add or x.dtype in (np.bool, np.float16):
            return ufunc.reduce(self.gather(x), axis=0, dtype=x.dtype)
        total = np.array(x, order="C")
        self.sum_in_place([total])
        return total if total.ndim else total[()]

    def sum_in_place(self, arrays: Sequence[Any]) -> None:
        _wait([self.communicator.Iallreduce(_mpi().IN_PLACE, array.reshape(-1)) for array in arrays])


def _bytes(array: Any) -> Any:
    return array.reshape(-1).view(np.uint8)


def _wait(requests: Sequence[Any], may_be_long: bool = False) -> None:
    """Data moves only while it is asked after, so only a wait for other ranks to arrive may sleep."""
    start = time.monotonic()
    while not _mpi().Request.Testall(requests):
        if may_be_long and time.monotonic() - start > _PATIENCE:
            time.sleep(_PATIENCE / 20)
        else:
            os.sched_yield()


@functools.cache
def _mpi() -> Any:
    try:
        from mpi4py import MPI
    except ImportError as error:
        raise ImportError("ts.distributed needs mpi4py and an MPI library: pip install '.[mpi]' mpich") from error
    return MPI


_groups: dict[tuple[int, ...], Group] = {}


@functools.cache
def world() -> Group:
    """All the ranks. The first call joins the job, and waits for the others to do so."""
    communicator = _mpi().COMM_WORLD.Dup()
    everyone = tuple(range(communicator.size))
    _groups[everyone] = Group(communicator, everyone)
    if len(everyone) > 1:
        atexit.register(_take_leave)
        _hook_exceptions()
        _share_blas_threads()
    return _groups[everyone]


def group_of(ranks: Sequence[int]) -> Group:
    """Only these ranks call it."""
    key, everyone = tuple(sorted(ranks)), world().communicator
    if key not in _groups:
        _groups[key] = Group(everyone.Create_group(everyone.group.Incl(key)), key)
    return _groups[key]


def _take_leave() -> None:
    """Tell whoever waits for this rank, now or later, that it will not come."""
    if not _mpi().Is_finalized():
        farewells = [group.announce(_ENDED) for group in _groups.values() if not group.final_error]
        _wait([request for request, _ in farewells], may_be_long=True)


def watch_for_failure() -> None:
    """If a launcher has started several ranks: from now on, before MPI starts, an uncaught exception ends the job."""
    if any(os.environ.get(name, "1") != "1" for name in _JOB_SIZES):
        _hook_exceptions()


@functools.cache
def _hook_exceptions() -> None:
    sys.excepthook = functools.partial(_end_the_job, sys.excepthook)


def _end_the_job(show: Any, kind: type[BaseException], error: BaseException, traceback: Any) -> None:
    atexit.unregister(_take_leave)
    if "mpi4py.MPI" in sys.modules and _mpi().Is_initialized() and not _mpi().Is_finalized():
        from mpi4py.run import set_abort_status

        set_abort_status(1)
        error.add_note(f"Raised on rank {_mpi().COMM_WORLD.rank}, which ends the job.")
    else:
        atexit.register(_die)
    show(kind, error, traceback)


def _die() -> None:
    """By a signal, which a launcher takes as the end of the job. An exit status alone it may ignore."""
    sys.stdout.flush()
    signal.raise_signal(signal.SIGTERM)


def _share_blas_threads() -> None:
    from threadpoolctl import threadpool_limits

    if not any(os.environ.get(name) for name in _BLAS_SETTINGS):
        threadpool_limits(fair_share(), "blas")
