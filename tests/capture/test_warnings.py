"""A program gives the warnings that eager code gives, at the same lines."""

import warnings

import numpy as np
import pytest
import scipy.linalg

import tostatic as ts

HILBERT, SMALL_HILBERT = scipy.linalg.hilbert(14), scipy.linalg.hilbert(14) + 1e-13 * np.eye(14)
MATRICES = [np.eye(14), HILBERT, SMALL_HILBERT, np.diag([1e-20, *[1] * 13])]


def warned(fn, *args, action="always", times=2):
    with warnings.catch_warnings(record=True, action=action) as seen:
        for _ in range(times):
            fn(*args)
    return [(each.category, str(each.message), each.filename, each.lineno) for each in seen]


def stores_complex(a):
    real = np.zeros(a.shape)
    real[:] = a * 1j
    real[0] = np.complex128(1j)
    return real


def hidden(a):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", np.exceptions.RankWarning)
        return np.polyfit(a[0] * 0 + 1, a[1], 2), (a * 1j).astype(int)


LIBRARY_CALLS = {
    "solve": lambda a: scipy.linalg.solve(a, a @ np.ones(14)),
    "solve_positive": lambda a: scipy.linalg.solve(a + 3e-16 * np.eye(14), a, assume_a="pos"),
    "left_to_scipy": lambda a: scipy.linalg.solve(a, np.ones(14), assume_a="sym"),
    "inv": lambda a: scipy.linalg.inv(a),
    "polyfit": lambda a: np.polyfit(a[0], a[1], 2, w=a[0] + 1),
    "astype": lambda a: (a * 1j).astype(float),
    "store": stores_complex,
    "hidden": hidden,
}


@pytest.mark.parametrize("name", LIBRARY_CALLS)
def test_a_librarys_warnings(name, backend):
    fn = LIBRARY_CALLS[name]
    static, expected = ts.to_static(fn, backend=backend), [warned(fn, a) for a in MATRICES]
    assert any(expected) or name == "inv"  # older SciPy's does not warn
    assert [warned(static, a) for a in MATRICES] == expected


def test_a_filter_makes_an_error_of_one_also_after_saving(jit, tmp_path):
    ts.save(LIBRARY_CALLS["polyfit"], tmp_path / "fit.tsp", [HILBERT])
    for fit in (jit(LIBRARY_CALLS["polyfit"]), ts.load(tmp_path / "fit.tsp")):
        with warnings.catch_warnings(action="error"):
            fit(HILBERT)
            with pytest.raises(np.exceptions.RankWarning):
                fit(np.eye(14))


def test_a_gradient_warns_once(jit):
    slope = ts.value_and_grad(lambda a: LIBRARY_CALLS["polyfit"](a).sum())
    for fn in (slope, jit(slope)):
        assert [each[0] for each in warned(fn, np.eye(14), times=1)] == [np.exceptions.RankWarning]


@pytest.mark.parametrize("level", [1, 2, 3, 4])
def test_warn_names_the_line_of_its_stack_level(jit, level):
    def inner(x):
        for k in range(2):
            if x[k] > 0:
                warnings.warn("positive", DeprecationWarning, stacklevel=level)

    def outer(x):
        if x.sum() > 0:
            inner(x)

    def call(fn):
        fn(np.ones(2))

    assert warned(call, jit(outer)) == warned(call, outer)


def test_the_default_filter_shows_each_line_once_and_filters_see_the_module(jit):
    def twice(x):
        warnings.warn("not converged", stacklevel=1)
        warnings.warn("not converged", stacklevel=1)

    static = jit(twice)
    warned(static, 0)  # a capture makes Python forget which warnings it has shown
    assert warned(static, 0, action="default") == warned(twice, 0, action="default")
    with warnings.catch_warnings(action="error"):
        warnings.filterwarnings("ignore", module=__name__)
        static(0)
