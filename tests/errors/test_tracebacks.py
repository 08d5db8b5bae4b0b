"""What an error shows: the user's frames, the line at fault, and all that it held."""

import concurrent.futures
import dataclasses
import inspect
import pickle
import subprocess
import sys
import time
import traceback

import numpy as np
import pytest

import tostatic as ts
from differential import X, leaf

SPEC = [ts.InputSpec([None], "float64")]


def frames(error):
    found = traceback.extract_tb(error.__traceback__)
    assert {frame.filename for frame in found} == {__file__}
    return [frame.name for frame in found[1:]]


def line_of(error):
    assert error.source.file == __file__ and str(error).count("  File ") == 1
    return inspect.getsource(sys.modules[__name__]).splitlines()[error.source.line - 1].strip()


def bad_index(x):
    for _ in range(int(x[2])):
        if x[0] > 0:
            x = x + x[int(x.sum() * 9)]
    return x


def bad_shape(x):
    return [x @ np.ones(9) for _ in range(2)] if x[0] > 0 else None


def bad_call(x):
    if x[0] > 0:
        return x * time.time()


@pytest.mark.parametrize(
    ("fn", "kind"), [(bad_index, IndexError), (bad_shape, ValueError), (bad_call, ts.UnsupportedError)]
)
def test_only_the_users_frames_show(fn, kind, backend):
    static = ts.to_static(fn, backend=backend)
    for x in (X, X, leaf()):
        with pytest.raises(kind) as caught:
            static(x)
        assert frames(caught.value) == [fn.__name__]
        assert inspect.getinnerframes(caught.tb)[-1].lineno == caught.traceback[-1].lineno + 1


def test_a_loaded_function_shows_the_saved_line(tmp_path):
    ts.save(bad_index, tmp_path / "f.tsp", SPEC)
    with pytest.raises(IndexError) as caught:
        ts.load(tmp_path / "f.tsp", backend="numpy").forward(X)
    assert traceback.extract_tb(caught.tb)[-1].name == "bad_index"


def test_a_host_call_keeps_its_own_frames(backend):
    def inner():
        raise KeyError("mine")

    def outer(x):
        inner()

    with pytest.raises(KeyError) as caught:
        ts.to_static(lambda x: ts.host_call(outer, x), backend=backend)(X)
    assert frames(caught.value) == ["outer", "inner"]


def test_blocks_have_the_name_of_their_function(jit):
    @ts.not_to_static
    def interrupt():
        raise KeyboardInterrupt

    def stopped(x):
        while x[0] > 0:
            if x[1] > 0:
                interrupt()

    with pytest.raises(KeyboardInterrupt) as caught:
        jit(stopped)(X)
    assert set(frames(caught.value)) == {"stopped", "interrupt"}


def spectrum(x):
    return np.sum(np.i0(x))


def leaky(x):
    return iter([x])


def calls_out(x):
    ts.host_call(print, x)


TOTALS = []


def remembers(x):
    TOTALS.append(x.sum())


def test_every_refusal_has_a_line(jit, tmp_path):
    for action, line in [
        (lambda: jit(spectrum)(leaf()).backward(), "return np.sum(np.i0(x))"),
        (lambda: jit(ts.value_and_grad(spectrum))(X), "return np.sum(np.i0(x))"),
        (lambda: ts.value_and_grad(spectrum)(X), "(lambda: ts.value_and_grad(spectrum)(X)"),
        (lambda: jit(leaky)(X), "def leaky(x):"),
        (lambda: jit(time.time)(), "(lambda: jit(time.time)()"),
        (lambda: np.asarray(leaf()), "(lambda: np.asarray(leaf())"),
        (lambda: ts.save(calls_out, tmp_path / "f.tsp", SPEC), "ts.host_call(print, x)"),
        (lambda: ts.save(remembers, tmp_path / "f.tsp", SPEC), "(lambda: ts.save(remembers"),
        (lambda: ts.export_onnx(spectrum, tmp_path / "f.onnx", SPEC), "return np.sum(np.i0(x))"),
    ]:
        with pytest.raises(ts.ConversionError) as caught:
            action()
        assert line_of(caught.value).startswith(line)
        assert pickle.loads(pickle.dumps(caught.value)).source == caught.value.source


def test_a_refusal_with_no_frame_of_the_users_has_a_source(jit):
    with concurrent.futures.ThreadPoolExecutor() as pool:
        assert pool.submit(jit(time.time)).exception().source.function == "run"


class Slotted(Exception):
    __slots__ = ("__hidden", "size", "unset")

    def __init__(self, size):
        super().__init__("slotted")
        self.size, self.__hidden = size, None

    def __str__(self):
        return f"{self.size} {self.__hidden}"


class OwnNew(ValueError):
    def __new__(cls, low, high):
        return super().__new__(cls)

    def __init__(self, low, high):
        super().__init__(f"not in {low}..{high}")


class Missing(FileNotFoundError):
    def __init__(self, path):
        super().__init__(2, "not there", path)


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    size: object


def noted(x):
    error = ValueError(f"{x[0]} is too large")
    error.add_note(f"try less than {x[0]}")
    if x[0] > 0.75:
        error.add_note("much less")
    raise error


def handling(x, hide):
    try:
        {}["key"]
    except KeyError:
        if hide:
            raise ValueError("hidden") from None
        raise ValueError("while handling")  # noqa: B904


def throw(error, cause=None):
    raise error from cause


RAISERS = {
    "axis": lambda x: x.sum(axis=1),
    "os": lambda x: throw(OSError(2, "No such file", "a.txt", None, "b.txt")),
    "os subclass": lambda x: throw(Missing("a.txt")),
    "decoding": lambda x: b"\xff".decode(),
    "encoding": lambda x: "é".encode("ascii"),
    "import": lambda x: throw(ImportError("gone", name="module", path="file")),
    "syntax": lambda x: throw(SyntaxError("bad", ("file", 1, 2, "text"))),
    "exit": lambda x: throw(SystemExit(3)),
    "slots": lambda x: throw(Slotted(x.sum())),
    "frozen": lambda x: throw(Frozen(x.sum())),
    "frozen, from a short loop": lambda x: [throw(Frozen(x.sum())) for _ in range(2)],
    "own new": lambda x: throw(OwnNew(1, 2)),
    "notes": noted,
    "cause": lambda x: throw(RuntimeError("outer"), Slotted(x[0])),
    "context": lambda x: handling(x, False),
    "no context": lambda x: handling(x, True),
    "wrapped": lambda x: throw(RuntimeError(ValueError(f"{x[0]}"))),
    "group": lambda x: throw(ExceptionGroup("two", [ValueError(f"{x[0]}"), Slotted(x[1])])),
}
FIELDS = "errno filename filename2 name path lineno code axis ndim start reason size unset __notes__".split()  # noqa: SIM905


def contents(error):
    context = error and not error.__suppress_context__ and contents(error.__context__)
    fields = [getattr(error, name, "absent") for name in FIELDS]
    return error and (type(error), str(error), repr(error), fields, contents(error.__cause__), context or None)


@pytest.mark.parametrize("name", RAISERS)
def test_an_error_under_a_branch_is_whole(name, backend):
    def fn(x):
        return RAISERS[name](x) if x[0] > 0 else x

    def raised(fn, x):
        with pytest.raises((Exception, SystemExit)) as caught:
            fn(x)
        return caught.value

    static = ts.to_static(fn, backend=backend)
    static(-X)
    for x in (X, 2 * X):
        assert contents(raised(static, x)) == contents(raised(fn, x))


def test_an_error_from_outside_is_raised_itself(jit):
    @jit
    def fail(x, error):
        if x[0] > 0:
            raise error

    for error in (ValueError("first"), ValueError("second")):
        with pytest.raises(ValueError) as caught:
            fail(X, error)
        assert caught.value is error and frames(error) == ["fail"]


def test_the_error_that_the_caller_was_handling_is_not_kept(jit):
    static = jit(lambda x: throw(Slotted(1)) if x[0] > 0 else x)
    try:
        raise KeyError("the caller's")
    except KeyError:
        static(-X)
    with pytest.raises(Slotted) as caught:
        static(X)
    assert caught.value.__context__ is None


def test_pytest_shows_the_line(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import numpy as np, tostatic as ts\n"
        "@ts.to_static(backend='numpy')\n"
        "def pick(x):\n"
        "    return x[int(x.sum())]\n"
        "def test_it():\n"
        "    pick(np.ones(3))\n"
    )
    command = [sys.executable, "-m", "pytest", "--showlocals", "--disable-plugin-autoload", "test_it.py"]
    shown = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120).stdout
    assert ">       return x[int(x.sum())]" in shown and "test_it.py:4: IndexError" in shown, shown
    assert "tostatic_runtime" not in shown and "static_function" not in shown
