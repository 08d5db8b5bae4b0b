"""Real jobs. The first runs the other files of this folder on several ranks."""

import subprocess
import sys

import pytest

from distributed.launching import ROOT, launch, needs_mpiexec
from tostatic_runtime.system import fair_share

pytestmark = needs_mpiexec


@pytest.mark.parametrize(
    ("count", "chosen"),
    [(3, "not native or native_step"), (2, "follows_one_process and not native"), (4, "two_axes")],
)
def test_on_several_ranks(count, chosen):
    options = ["-x", "-q", "-p", "no:cacheprovider", "--ignore", __file__, "-k", chosen]
    status, output = launch(count, "-m", "mpi4py", "-m", "pytest", *options, ROOT / "tests/distributed")
    assert status == 0 and output.count(" passed") == count, output


def test_the_example_learns():
    status, output = launch(2, ROOT / "examples/data_parallel.py")
    assert status == 0 and float(output.partition("accuracy on 2 rank(s): ")[2]) > 0.98, output


@pytest.mark.parametrize(
    "rank", ["ts.distributed.get_rank()", "int(os.environ['PMI_RANK'])"], ids=["later", "before MPI"]
)
def test_a_rank_that_raises_ends_the_job(rank):
    script = f"import os, time, tostatic as ts; time.sleep(600) if {rank} == 0 else {{}}['my key']"
    status, output = launch(2, "-c", script, timeout=90)
    assert status and "KeyError: 'my key'" in output and "TIMED OUT" not in output, output


def test_threads_are_shared_and_nobody_waits_for_a_rank_that_has_ended():
    script = """
import threadpoolctl, tostatic as ts
from tostatic_runtime.backends.cpu.runtime.threads import thread_count
if ts.distributed.get_rank() == 0:
    print("threads:", {thread_count(), *(pool["num_threads"] for pool in threadpoolctl.threadpool_info())})
    ts.distributed.barrier()
"""
    status, output = launch(2, "-u", "-c", script, timeout=90)
    assert status and "rank 1 is at the end of its program" in output, output
    assert f"threads: {{{max(1, fair_share() // 2)}}}" in output


def test_a_rank_that_gathers_alone_is_told_wherever_the_others_are(tmp_path):
    script = """
import pathlib, sys
from tostatic.distributed import *
pair = shard_tensor([1.0, 2.0], ProcessMesh([0, 1]), [Shard(0)])
for _ in range(2):  # a second try must not get the ranks out of step
    try:
        pair.numpy() if get_rank() == 0 else all_reduce(1)
    except RankError as error:
        message = str(error)
pathlib.Path(sys.argv[1], str(get_rank())).write_text(message)
"""
    status, output = launch(3, "-c", script, tmp_path, timeout=90)
    assert status == 0, output
    *in_the_mesh, outside = [(tmp_path / rank).read_text() for rank in "012"]
    assert all("rank 0 is at the gathering" in told and "rank 1 is at all_reduce" in told for told in in_the_mesh)
    assert "rank 0 is at the end of its program" in outside


def test_mpi4py_is_needed_only_by_the_first_call():
    script = "import sys; sys.modules['mpi4py'] = None; import tostatic as ts; ts.nn, ts.distributed.get_rank()"
    found = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "ImportError: ts.distributed needs mpi4py" in found.stderr and "[mpi]" in found.stderr
