"""The suites on start-up time, memory, and how both time and memory grow with the problem."""

import dataclasses
import importlib
import pathlib
import statistics
import subprocess
import sys
import tempfile
from typing import NamedTuple

import numpy as np

from . import contenders, workloads
from .case import Case
from .loop_nests import LOOP_NESTS
from .measure import check_agreement, in_fresh_process, peak_memory, summary, time_in_turns, timed
from .report import Target, duration, megabytes, ratio, table
from .slice_writes import SLICE_WRITES
from .workloads import WORKLOADS

_TIME_IMPORT = "import time, numpy; start = time.perf_counter(); import {}; print(time.perf_counter() - start)"
# tostatic's first call imports the last two.
_IMPORTS = {
    "tostatic": ("tostatic", "tostatic.capture.capture", "tostatic_runtime.backends.cpu.adapters.cpython"),
    "torch": ("torch",),
}
_SCALES = 1, 10
GROWING = {
    "lstm_trips": Case(workloads.lstm, 500, lambda rng, n: workloads.sequences(rng, 64, n), differentiate=True),
    "jacobi_trips": Case(workloads.jacobi, 100, lambda rng, n: (rng.random((256, 256)), n)),
    "element_trips": dataclasses.replace(SLICE_WRITES["one_by_one"], size=1_000_000),
    "row_trips": dataclasses.replace(SLICE_WRITES["row_by_row"], size=1_000_000),
    "norm_gelu_size": dataclasses.replace(WORKLOADS["norm_gelu"], size=2048),
    "burgers_size": dataclasses.replace(SLICE_WRITES["burgers"], size=100_000),
    "crc32_size": dataclasses.replace(LOOP_NESTS["crc32"], size=200_000),
}


class Memory(NamedTuple):
    imports: int
    beyond: int
    answer: list


def _time_import(name):
    command = [sys.executable, "-c", _TIME_IMPORT.format(name)]
    return statistics.median(float(subprocess.check_output(command)) for _ in range(7))


def time_import(name, options):
    return in_fresh_process(_time_import, name)


def judge_imports(results):
    rows = [{"Package": f"`{name}`", "Import, after NumPy's": duration(seconds)} for name, seconds in results.items()]
    return table(rows), [Target("What the import adds to NumPy's", 1e3 * max(results.values()), 150, True, " ms")]


def _first_call(name, extra):
    seconds, result = timed(contenders.tostatic(WORKLOADS[name], WORKLOADS[name].arguments(extra)))
    return seconds, summary(result)


def _files_in(folder):
    """LLVM's output is always saved, and saving makes a new file."""
    return {(path, path.stat().st_ino) for path in pathlib.Path(folder).rglob("*") if path.is_file()}


def time_cache(name, options):
    with tempfile.TemporaryDirectory() as cache:
        cold, expected = in_fresh_process(_first_call, name, options.extra, cache=cache)
        saved = _files_in(cache)
        warm, found = in_fresh_process(_first_call, name, options.extra, cache=cache)
        check_agreement(name, {"a cold call": expected, "a warm one": found})
        return cold, warm, len(saved), len(_files_in(cache) - saved)


def judge_cache(results):
    rows = [
        {"Case": name, "Cold": duration(cold), "Warm": duration(warm), "Modules compiled": f"{before}, then {again}"}
        for name, (cold, warm, before, again) in results.items()
    ]
    again = sum(again for *_, again in results.values())
    return table(rows), [Target("Modules that LLVM compiles when the disk cache is warm", again, 0, True, "")]


def _small_layer(x):
    return np.tanh(x @ x).sum(axis=0)


def _peak_beyond_imports(name, contender, extra):
    start = peak_memory()
    for module in _IMPORTS[contender]:
        importlib.import_module(module)
    if contender == "tostatic":  # LLVM's own code is paged in by its first use, and counts as an import.
        importlib.import_module("tostatic").to_static(_small_layer)(np.ones((16, 16), np.float32))
    imported = peak_memory()
    _, result = timed(contenders.CONTENDERS[contender](WORKLOADS[name], WORKLOADS[name].arguments(extra)), 5)
    return Memory(imported - start, peak_memory() - imported, summary(result))


def weigh(name, options):
    found = {
        contender: in_fresh_process(_peak_beyond_imports, name, contender, options.extra) for contender in _IMPORTS
    }
    check_agreement(name, {contender: memory.answer for contender, memory in found.items()})
    return found


def judge_memory(results):
    ratios = {name: found["tostatic"].beyond / found["torch"].beyond for name, found in results.items()}
    rows = [
        {"Case": name}
        | {f"{contender}'s imports": megabytes(memory.imports) for contender, memory in found.items()}
        | {f"{contender}, beyond them": megabytes(memory.beyond) for contender, memory in found.items()}
        | {"Ratio": ratio(ratios[name])}
        for name, found in results.items()
    ]
    return table(rows), [
        Target("Peak memory beyond the imports over eager torch's, worst", max(ratios.values()), 1, True)
    ]


def _warm_up(name):
    case = dataclasses.replace(GROWING[name], size=100)
    contenders.tostatic(case, case.arguments())()


def _memory(name, extra, times):
    case = GROWING[name]
    _warm_up(name)
    before = peak_memory()
    timed(contenders.tostatic(case, case.arguments(extra, times)), 5)
    return max(peak_memory() - before, 1e6)


def _times(name, extra):
    calls = [contenders.tostatic(GROWING[name], GROWING[name].arguments(extra, times)) for times in _SCALES]
    return [timing.seconds for timing in time_in_turns(*calls)]


def grow(name, options):
    """The times come first and cache the machine code, since the peak of LLVM's own memory would hide the growth."""
    with tempfile.TemporaryDirectory() as cache:
        in_fresh_process(_warm_up, name, cache=cache)
        seconds = in_fresh_process(_times, name, options.extra, cache=cache)
        return seconds, [in_fresh_process(_memory, name, options.extra, times, cache=cache) for times in _SCALES]


def judge_growth(results):
    rows, times, memories = [], [], []
    for name, ((seconds, more_seconds), (memory, more_memory)) in results.items():
        times.append(more_seconds / seconds)
        memories.append(more_memory / memory)
        time = f"{duration(seconds)} to {duration(more_seconds)}: {ratio(times[-1])}"
        space = f"{megabytes(memory)} to {megabytes(more_memory)}: {ratio(memories[-1])}"
        rows.append({"Case": name, "Time": time, "Memory": space})
    return table(rows), [
        Target("Growth of time for 10x the trips or the size, worst", max(times), 12, True),
        Target("Growth of memory for 10x the trips or the size, worst", max(memories), 12, True),
    ]
