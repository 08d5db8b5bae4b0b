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

from ..signals import raise_held
from ..system import fair_share, yield_core

# The group and the purpose are checksums, since the text may be cut short.
_ANNOUNCEMENT = np.dtype([("group", np.uint32), ("purpose", np.uint32), ("flag", bool), ("text", "S247")])
_ENDED = "the end of its program"
_PATIENCE = 0.002  # seconds for which a rank looks out for the others without sleeping
_JOB_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")
_BLAS_SETTINGS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


class RankError(RuntimeError):
    """The ranks have come to different collectives, or one of them has ended."""


class _Job:
    """This rank's line to the others. Each pair hears the other's announcements in order, whatever group makes them."""

    def __init__(self) -> None:
        self.communicator = _mpi().COMM_WORLD.Dup()
        self.rank, self.ranks = self.communicator.rank, tuple(range(self.communicator.size))
        self.ended: set[int] = set()
        self.final_error: str | None = None  # of a disagreement after which the ranks cannot get in step again

    def announce(self, ranks: Sequence[int], purpose: str, flag: bool = False) -> Any:
        """Tell `ranks`, of which this is one, where it has come to. Gives what each of them has told it."""
        heard, text = np.zeros(len(ranks), _ANNOUNCEMENT), purpose.encode()
        heard[ranks.index(self.rank)] = zlib.crc32(repr(ranks).encode()), zlib.crc32(text), flag, text
        rows = dict(zip(ranks, _bytes(heard).reshape(len(ranks), -1), strict=True))
        own = rows.pop(self.rank)
        requests = [self.communicator.Irecv(row, rank) for rank, row in rows.items()]
        _wait(requests + [self.communicator.Isend(own, rank) for rank in rows], may_be_long=True)
        return heard

    def disagreement(self, ranks: Sequence[int], heard: Any) -> RankError:
        purposes = {rank: text.decode(errors="replace") for rank, text in zip(ranks, heard["text"], strict=True)}
        lines = [f"  rank {rank} is at {purpose}" for rank, purpose in purposes.items()]
        cure = "Cure: have every rank call the same collectives, in the same order, on the same shapes and dtypes."
        if any("gradient" in purpose for purpose in purposes.values()):
            cure += " A backward pass that goes through a collective or a DataParallel must do so on every rank."
        message = "\n".join(["The ranks disagree about what comes next:", *lines, cure])
        self.ended.update(rank for rank, purpose in purposes.items() if purpose == _ENDED)
        if self.ended or _differ(heard["group"]):
            self.final_error = message
        return RankError(message)


class Group:
    """Some of the job's ranks, in ascending order. All of them make the same calls in the same order."""

    def __init__(self, ranks: tuple[int, ...]) -> None:
        self.ranks, self.position = ranks, ranks.index(_job().rank)
        self.meetings = 0  # so far, which is the same number on every rank

    def meet(self, purpose: str, flag: bool = False) -> bool:
        """Wait until all have come with the same `purpose`, and say whether any raised its `flag`."""
        job = _job()
        if job.final_error:
            raise RankError(job.final_error)
        heard = job.announce(self.ranks, purpose, flag)
        self.meetings += 1
        if _differ(heard["purpose"]) or _differ(heard["group"]):
            raise job.disagreement(self.ranks, heard)
        return any(heard["flag"].tolist())

    @functools.cached_property
    def communicator(self) -> Any:
        """Made only after a meeting, since MPI would wait for ever for a rank that does not come."""
        everyone = _job().communicator
        return everyone.Create_group(everyone.group.Incl(self.ranks))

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


def _differ(numbers: Any) -> bool:
    return len(set(numbers.tolist())) > 1


def _bytes(array: Any) -> Any:
    return array.reshape(-1).view(np.uint8)


def _wait(requests: Sequence[Any], may_be_long: bool = False) -> None:
    """Data moves only while it is asked after, so only a wait for other ranks to arrive may sleep."""
    start = time.monotonic()
    while not _mpi().Request.Testall(requests):
        if may_be_long and time.monotonic() - start > _PATIENCE:
            raise_held()  # The other ranks may never come.
            time.sleep(_PATIENCE / 20)
        else:
            yield_core()


@functools.cache
def _mpi() -> Any:
    try:
        from mpi4py import MPI
    except ImportError as error:
        raise ImportError("ts.distributed needs mpi4py and an MPI library: pip install '.[mpi]' mpich") from error
    return MPI


@functools.cache
def _job() -> _Job:
    """The first call joins the job, and waits for the others to do so."""
    job = _Job()
    if len(job.ranks) > 1:
        atexit.register(_take_leave)
        _hook_exceptions()
        _share_blas_threads()
    return job


_group = functools.cache(Group)


@functools.cache
def world() -> Group:
    """All the ranks."""
    return _group(_job().ranks)


def group_of(ranks: Sequence[int]) -> Group:
    """Only these ranks call it."""
    return _group(tuple(sorted(ranks)))


def _take_leave() -> None:
    """Tell whoever waits for this rank, now or later, that it will not come."""
    if not _mpi().Is_finalized():
        _job().announce([rank for rank in _job().ranks if rank not in _job().ended], _ENDED)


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
