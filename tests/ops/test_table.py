"""Every sample against NumPy: on Tensors, and as a program whose descriptors are checked as it runs."""

import numpy as np
import pytest

from ops.harness import arguments, assert_same, function, outcome, plain, tensors, traced
from ops.samples import SAMPLES
from ops.worlds import WORLDS
from tostatic_runtime.backends.interpreter import run_node
from tostatic_runtime.errors import ConversionError
from tostatic_runtime.ir import describe, sizes, verify

every_sample = pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample.code)


def worlds(sample):
    return WORLDS[:1] if "f64" in sample.marks else [world for world in WORLDS if f"-{world}" not in sample.marks]


def sharing(results, args):
    """For each result and argument: whether they are one object, and whether they share memory."""
    arrays = [x for x in args if isinstance(plain(x), np.ndarray)]
    return [[np.shares_memory(plain(result), plain(x)) for x in arrays] for result in results if result is not None]


@every_sample
def test_on_tensors(sample):
    for world in worlds(sample):
        check_on_tensors(sample, world)


def check_on_tensors(sample, world):
    originals, args = arguments(sample, world), tensors(arguments(sample, world))
    expected, found = outcome(function(sample), *originals), outcome(function(sample, on_ops=True), *args)
    assert world != "float64" or isinstance(expected, Exception) == ("raises" in sample.marks)
    assert_same(found, expected, world)
    if not isinstance(expected, Exception):
        assert_same(args, originals, world)
        assert sharing(found, args) == sharing(expected, originals)


def run_checked(program, args):
    """Interpret a program, holding each value to its descriptor and each error to what its node declares."""
    verify(program)
    values, seen = dict(zip(program.inputs, args, strict=True)), {}
    for node in program.body.nodes:
        try:
            run_node(node, values)
        except Exception as error:
            is_declared = {type(error), Exception} & {*node.errors} or isinstance(error, ConversionError)
            assert is_declared, f"{node} raises {error!r}, which it does not declare"
            raise
        for value in node.outputs:
            actual, declared = describe(values[value]), value.type
            assert (actual.dtype, actual.ndim) == (declared.dtype, declared.ndim), f"{node}: {actual} for {declared}"
            for n, dim in zip((*actual.shape, actual.known), (*declared.shape, declared.known), strict=True):
                assert n == (seen.setdefault(dim, n) if isinstance(dim, sizes.Size) else dim), f"{node}: {dim} is {n}"
    return [values[value] for value in program.outputs]


def check_as_program(sample, world, run_time_sizes):
    if "views" in sample.marks:
        return

    def run(*args):
        return run_checked(traced(function(sample, on_ops=True), args, run_time_sizes), args)

    expected, found = outcome(function(sample), *arguments(sample, world)), outcome(run, *arguments(sample, world))
    if isinstance(found, AssertionError):
        raise found
    assert_same(found, expected, world)


@every_sample
def test_as_program(sample):
    for world in worlds(sample):
        check_as_program(sample, world, run_time_sizes=False)


@every_sample
def test_with_run_time_sizes(sample):
    for world in () if "fixed" in sample.marks else {"float64", "empty", "unit"}.intersection(worlds(sample)):
        check_as_program(sample, world, run_time_sizes=True)
