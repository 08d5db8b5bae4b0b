"""Starts real ranks, on loopback only."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MPIEXEC = Path(sys.executable).with_name("mpiexec")
needs_mpiexec = pytest.mark.skipif(not MPIEXEC.exists(), reason="the mpich wheel is not installed")


def launch(count, *arguments, timeout=300):
    """The exit status and output of `python *arguments` on `count` ranks."""
    local = ["-launcher", "fork", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1"]
    settings = {"UCX_TLS": "sm,self", "MPIEXEC_TIMEOUT": str(timeout), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    inherited = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    job = subprocess.run(
        [MPIEXEC, *local, "-n", str(count), sys.executable, *arguments],
        env=inherited | settings,
        cwd=ROOT,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=timeout + 10,
    )
    return job.returncode, job.stdout
