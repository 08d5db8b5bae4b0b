"""A newcomer's mistakes: each gets an error that names it, at the newcomer's own line."""

import runpy
import subprocess
import sys
import time

import numpy as np
import pytest

import tostatic as ts

X = np.array([0.5, -1.5, 2.0])


def test_a_refusal_inside_an_installed_package_shows_the_line_that_called_it(tmp_path):
    module = tmp_path / "site-packages" / "progress.py"
    module.parent.mkdir()
    module.write_text("import time\n\ndef track(steps):\n    time.time()\n    return steps\n")
    track = runpy.run_path(str(module))["track"]

    def count(x):
        for _ in track(range(3)):
            x = x + 1
        return x

    with pytest.raises(ts.UnsupportedError, match=r"`time.time` may .* in `track`, at .*progress.py:4\.") as caught:
        ts.to_static(count)(X)
    assert caught.value.source.file == __file__ and "for _ in track(range(3)):" in str(caught.value)


@pytest.mark.skipif(sys.version_info < (3, 13), reason="an older Python does not keep the text")
def test_a_function_that_was_typed_rather_than_saved_converts():
    typed = "import numpy as np, tostatic as ts; print(ts.to_static(lambda x: x if x[0] > 0 else -x)(np.array([-1])))"
    assert subprocess.check_output([sys.executable, "-c", typed], text=True) == "[1]\n"


def test_endless_recursion_shows_a_line_of_it():
    def forever(x):
        return forever(x)

    with pytest.raises(RecursionError) as caught:
        ts.to_static(forever)(X)
    assert "return forever" in str(caught.traceback[-1].statement)


def test_going_past_an_override_of_a_built_in_container_is_refused():
    class Doubled(dict):
        def __getitem__(self, key):
            return 2 * dict.__getitem__(self, key)

    settings = Doubled(scale=3)
    with pytest.raises(ts.UnsupportedError, match="`Doubled` overrides methods of a built-in container"):
        ts.to_static(lambda x: x * dict.__getitem__(settings, "scale"))(X)


def test_another_librarys_array_is_named_in_full():
    foreign = type("Tensor", (), {"__module__": "other", "__array__": lambda self, dtype=None, copy=None: X})()
    with pytest.raises(ts.UnsupportedError, match=r"(?s)`x`, a other.Tensor, .*np.asarray"):
        ts.to_static(lambda x: np.sum(x))(foreign)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: ts.InputSpec(3, "float64"), "a list of sizes and then a dtype"),
        (lambda: ts.InputSpec("batch", "float64"), "a list of sizes and then a dtype"),
        (lambda: ts.InputSpec("float64", [3]), "a list of sizes and then a dtype"),
        (lambda: ts.to_static(lambda x: x, input_spec=[(None, 3)])(X), r"ts.InputSpec\(shape, dtype\)"),
        (lambda: ts.host_call(time.time, returns=float), "as `returns` an InputSpec"),
    ],
)
def test_a_malformed_spec_is_named(mistake, message):
    with pytest.raises(TypeError, match=message):
        mistake()


def test_a_bug_in_a_join_is_not_taken_for_the_users_error(jit, monkeypatch):
    def f(x):
        try:
            return x if x[0] > 0 else -x
        except TypeError:
            return x * 0

    monkeypatch.setattr("tostatic.capture.joining.joins.Join.finish", None)
    with pytest.raises(ts.UnsupportedError, match="bug in tostatic") as caught:
        jit(f)(np.ones(2))
    assert isinstance(caught.value.__cause__, TypeError) and caught.value.source.line == f.__code__.co_firstlineno + 2


def test_a_generator_lacks_a_method(jit):
    rng = np.random.RandomState(0)
    with pytest.raises(AttributeError, match="RandomState' object has no attribute 'integers'"):
        jit(lambda: rng.integers(5))()
