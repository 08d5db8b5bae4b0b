"""What arrays and objects have besides their values: shared namespaces, metadata, print options and odd layouts."""

import copy

import numpy as np
import pytest

import tostatic as ts
from differential import X, assert_same_steps


def interpreted(fn, **options):
    return ts.to_static(fn, backend="numpy", **options)


class Plain:
    pass


class Other:
    pass


@pytest.mark.parametrize("cls", [Plain, Other])
@pytest.mark.parametrize("sharing", [(False, True), (True, False)])
def test_instances_may_come_to_share_a_dict_or_cease_to(cls, sharing):
    def steps(jit):
        @jit
        def f(x, a, b):
            a.rate = 5
            return x * b.rate

        for is_shared in sharing:
            a, b = Plain(), cls()
            a.rate = b.rate = 1
            b.__dict__ = vars(a) if is_shared else vars(b)
            yield f(X, a, b), a.rate, b.rate

    assert_same_steps(steps, interpreted)


def test_returned_instances_still_share_their_dict():
    state = {"count": 1}

    def f(x):
        a, b, c = Plain(), Other(), Plain()
        b.__dict__, c.__dict__ = a.__dict__, state
        a.x = x + 1
        return a, b, c

    a, b, c = interpreted(f)(X)
    assert vars(a) is vars(b) and vars(c) is state and (b.x == X + 1).all()


def test_the_metadata_of_a_dtype_is_guarded():
    @interpreted
    def in_metres(x):
        return x * (1000 if x.dtype.metadata and x.dtype.metadata["unit"] == "km" else 1)

    dtypes = [float, *(np.dtype(float, metadata={"unit": unit}) for unit in ("km", "m", "km"))]
    assert [in_metres(np.ones(1, dtype))[0] for dtype in dtypes] == [1, 1000, 1, 1000]
    assert len(in_metres.programs) == 3


def test_text_of_constants_follows_the_print_options():
    def steps(jit):
        scalars = jit(lambda: print(repr(np.float64(2)), np.float64(1 / 3), [np.int8(1)]))
        length = jit(lambda: len(str(np.array([1 / 3]))))
        for options in ({}, {"legacy": "1.13"}, {"legacy": "1.25"}, {"precision": 2}):
            with np.printoptions(**options):
                found = scalars(), length()
            yield found

    assert_same_steps(steps, interpreted)


@pytest.mark.parametrize("copied", [copy.copy, copy.deepcopy])
def test_a_copy_of_a_broadcast_has_numpys_layout(copied):
    def f(x):
        return copied(np.broadcast_to(x, (3, 4))), copied(np.broadcast_to(x[:, None], (4, 3)))

    assert [x.strides for x in interpreted(f)(X)] == [x.strides for x in f(X)]


@pytest.mark.parametrize("step", [1, -1])
def test_fortran_order_with_a_run_time_size_of_one(step):
    def f(y):
        return np.block([y[-1], y[-1]]), y + 1

    static = interpreted(f, input_spec=[ts.InputSpec([None] * 3, float)])
    for shape in [(2, 3, 4), (2, 5, 1)][::step]:
        y = np.ones(shape, order="F")
        assert [x.flags.f_contiguous for x in static(y)] == [x.flags.f_contiguous for x in f(y)]


@pytest.mark.parametrize(
    "spread", [lambda x: np.meshgrid(x, x, copy=False), lambda x: np.broadcast_arrays(x, X[:, None])]
)
def test_a_write_through_a_broadcast_that_numpy_allows_is_refused(spread):
    def f(x, cure):
        grid = cure(spread(x)[0])
        grid[0, 0] = 5
        return grid

    with pytest.raises(ts.AliasError, match="copy"):
        interpreted(f)(X.copy(), lambda view: view)
    assert (interpreted(f)(X, np.copy) == f(X, np.copy)).all()


def copies(x, keys):
    members = set(keys)
    return list(set(members)), list(frozenset(members)), list(copy.copy(members)), list(members.copy())


def changed_on_another_path(x, keys):
    members = set(keys)
    for limit in (8, 9):
        if x[0] > limit:
            members.add(999)
            raise ValueError
    return list(members)


@pytest.mark.parametrize("fn", [copies, changed_on_another_path])
def test_a_set_is_iterated_in_pythons_order(fn):
    for keys in np.random.default_rng(0).integers(100, size=(4, 6)) * 4:
        assert interpreted(fn)(X, tuple(keys.tolist())) == fn(X, tuple(keys.tolist()))
