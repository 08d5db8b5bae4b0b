"""The suites that ask what a convenience costs: a gradient, Tensors, a run-time size, or no conversion at all."""

import dataclasses

import numpy as np

from . import contenders
from .measure import check_agreement, in_fresh_process, summary, time_in_turns
from .report import Target, duration, ratio, table
from .slice_writes import SLICE_WRITES
from .workloads import WORKLOADS

DIFFERENTIATED = [name for name, case in WORKLOADS.items() if case.differentiate]
# For each argument, the axis that counts the samples.
BATCH_AXES = {
    "norm_gelu": (0, None, None),
    "mlp_small": (None, 0, 0),
    "mlp_large": (None, 0, 0),
    "lstm": (None, 1, 0),
    "adaptive_ode": (None, 0),
    "transformer": (None, 0),
}
_TENSOR_ALLOWANCE = 40e-6
_GRADIENT_SCALES = (1, 30, 1000)


def _seconds_of(name, calls):
    timings = dict(zip(calls, time_in_turns(*calls.values()), strict=True))
    check_agreement(name, {title: timing.answer for title, timing in timings.items()})
    return {title: timing.seconds for title, timing in timings.items()}


def _judge_pairs(results, label, bound, allowance=0.0):
    """Each result has two times, of which the second is judged against the first."""
    rows, worst = [], 0.0
    for name, times in results.items():
        base, other = times.values()
        worst = max(worst, (other - allowance) / base)
        rows.append({"Case": name, **{title: duration(t) for title, t in times.items()}, "Cost": ratio(other / base)})
    return table(rows), [Target(label, worst, bound, True)]


def _time_gradient(name, extra):
    case, found = SLICE_WRITES[name], {}
    for times in _GRADIENT_SCALES:
        args = case.arguments(extra, times)
        calls = [contenders.tostatic(each, args) for each in (dataclasses.replace(case, differentiate=False), case)]
        forward, both = time_in_turns(*calls)
        check_agreement(name, {"NumPy": summary(case.function(*args)), "tostatic": forward.answer})
        _check_slope(name, case.function, args, calls[1]()[1])
        found[case.size * times + extra] = {"Forward": forward.seconds, "Value and gradient": both.seconds}
    return found


def _check_slope(name, function, args, gradient):
    step = 1e-5 * np.random.default_rng(0).random(gradient.shape)
    rise = function(args[0] + step, *args[1:]) - function(args[0] - step, *args[1:])
    check_agreement(name, {"a finite difference": summary(rise / 2), "the gradient": summary(np.vdot(gradient, step))})


def time_gradient(name, options):
    return in_fresh_process(_time_gradient, name, options.extra)


def judge_gradients(results):
    rows = {f"{name}, {size:,} elements": times for name, sizes in results.items() for size, times in sizes.items()}
    return _judge_pairs(rows, "A slice-writing loop's gradient over its forward run, worst", 6)


def _time_tensors(name, extra):
    case = WORKLOADS[name]
    args = case.arguments(extra)
    calls = {"`value_and_grad`": contenders.tostatic(case, args), "`backward()`": contenders.tensors(case, args)}
    return _seconds_of(name, calls)


def time_tensors(name, options):
    return in_fresh_process(_time_tensors, name, options.extra)


def judge_tensors(results):
    return _judge_pairs(results, "The Tensor path, less 40 us, over `value_and_grad`, worst", 1.2, _TENSOR_ALLOWANCE)


def _time_batch(name, extra):
    from tostatic import InputSpec

    case = WORKLOADS[name]
    args = case.arguments(extra)
    specs = [
        None if axis is None else InputSpec((*x.shape[:axis], "batch", *x.shape[axis + 1 :]), x.dtype)
        for x, axis in zip(args, BATCH_AXES[name], strict=True)
    ]
    calls = {"Fixed size": contenders.tostatic(case, args), "Run-time size": contenders.tostatic(case, args, specs)}
    return _seconds_of(name, calls)


def time_batch(name, options):
    return in_fresh_process(_time_batch, name, options.extra)


def judge_batches(results):
    return _judge_pairs(results, "A run-time batch size over a fixed one, worst", 1.25)


def _time_eagerly(name, extra):
    case = WORKLOADS[name]
    args = case.arguments(extra)
    calls = {"autograd": contenders.autograd(case, args), "Tensors": contenders.tensors(case, args, False)}
    return _seconds_of(name, calls)


def time_eager(name, options):
    return in_fresh_process(_time_eagerly, name, options.extra)


def judge_eager(results):
    return _judge_pairs(results, "Eager Tensors over `autograd`, worst", 1)
