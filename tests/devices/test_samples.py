"""The table of samples on a device, against NumPy: values, errors, writes, views and gradients."""

import numpy as np
import pytest

import tostatic as ts
from ops.harness import arguments, assert_same, function, outcome, plain, tensors, traced
from ops.samples import SAMPLES
from ops.test_gradients import ON_TENSORS, parts
from ops.test_table import sharing, worlds
from tostatic_runtime.devices import device_of, on_host, shares_memory
from tostatic_runtime.execute import Compiled
from tostatic_runtime.ir import Block, Builder, Program, Value

pytestmark = pytest.mark.filterwarnings("ignore::tostatic_runtime.devices.FallbackWarning")


def on(device, args):
    return [x.to(device) if isinstance(x, ts.Tensor) else x for x in tensors(args)]


def at_home(found):
    return found if isinstance(found, Exception) else [on_host(plain(x)) for x in found]


def some_worlds(position, sample):
    """The plain world, and one of the others in turn."""
    first, *others = worlds(sample)
    return [first, others[position % len(others)]] if others else [first]


def check_on_tensors(sample, world, device):
    originals, args = arguments(sample, world), on(device, arguments(sample, world))
    expected, found = outcome(function(sample), *originals), outcome(function(sample, on_ops=True), *args)
    assert_same(at_home(found), expected, world)
    if not isinstance(expected, Exception):
        assert_same(at_home(args), originals, world)
        assert all(x.device == device for x in [*found, *args] if isinstance(x, ts.Tensor))
        arrays = [plain(x) for x, original in zip(args, originals, strict=True) if isinstance(original, np.ndarray)]
        shared = [[shares_memory(plain(result), x) for x in arrays] for result in found if result is not None]
        assert shared == sharing(expected, originals)


def check_as_program(sample, world, device):
    def run(*args):
        program = traced(function(sample, on_ops=True), args, run_time_sizes=False)
        given = [plain(x) for x in on(device, args)]
        where = list(map(device_of, given))
        builder = Builder(Block([Value(v.type.but(device=at)) for v, at in zip(program.inputs, where, strict=True)]))
        builder.block.yields = builder.replay(program.body, builder.block.args)
        return Compiled(Program("sample", builder.block), "numpy").executable.run(*given)

    expected, found = outcome(function(sample), *arguments(sample, world)), outcome(run, *arguments(sample, world))
    assert_same(at_home(found), expected, world)


def gradients(sample, device):
    args = on(device, arguments(sample, "float64"))
    inputs = [x for x in args if isinstance(x, ts.Tensor) and x.dtype.kind == "f"]
    for x in inputs:
        x.stop_gradient = False
    results = outcome(function(sample, on_ops=True), *(x.copy() if isinstance(x, ts.Tensor) else x for x in args))
    reached = [y for y in results if isinstance(y, ts.Tensor) and not y.stop_gradient]
    with np.errstate(all="ignore"):
        found = ts.grad([np.sin(part) for y in reached for part in parts(y)], inputs, allow_unused=True)
    assert all(g is None or g.device == device for g in found)
    return at_home(found)


@pytest.mark.parametrize(("position", "sample"), list(enumerate(SAMPLES)), ids=[sample.code for sample in SAMPLES])
def test_sample(position, sample, device):
    for world in some_worlds(position, sample):
        check_on_tensors(sample, world, device)
    if "views" not in sample.marks:
        check_as_program(sample, "float64", device)
    if sample in ON_TENSORS:
        assert_same(gradients(sample, device), gradients(sample, "cpu"))
