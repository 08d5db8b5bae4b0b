"""Runs a scenario in a fresh process, for those that take signals, fork, lower a limit or measure memory."""

import os
import subprocess
import sys


def start(scenario, *arguments, **environment):
    """`scenario` is a function of a module in this folder, and the arguments are literals."""
    module = os.path.splitext(os.path.basename(scenario.__code__.co_filename))[0]
    script = f"from stress.{module} import {scenario.__name__} as scenario; scenario(*{arguments!r})"
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **environment}
    command = [sys.executable, "-X", "faulthandler", "-c", script]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def finish(process):
    """What it printed. It must succeed."""
    try:
        output = process.communicate(timeout=240)[0]
    finally:
        process.kill()
    assert process.returncode == 0, output
    return output


def in_own_process(scenario, *arguments, **environment):
    return finish(start(scenario, *arguments, **environment))


def status_bytes(field):
    """A figure of Linux's for this process, such as `VmRSS`."""
    with open("/proc/self/status") as lines:
        return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))
