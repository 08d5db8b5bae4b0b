"""Writes golden files for the ops that none covers yet: `PYTHONPATH=tests python -m saving.golden NAME`.

Each is a function without arguments, beside what it gave in plain NumPy. Once written, a file is never changed.
"""

import collections
import contextlib
import io
import sys
import tempfile
import types
from pathlib import Path

import numpy as np
import scipy.linalg

import tostatic as ts
from ops.harness import LIBRARIES, arguments, parse
from ops.samples import SAMPLES
from tostatic.saving import freeze
from tostatic_runtime.archive import limits
from tostatic_runtime.ops.primitives import conversion, lists, parts, reductions, shapes, signals, slices, sorting
from tostatic_runtime.optim import merged_momentum

FOLDER = Path(__file__).parent / f"golden_v{limits.VERSION}"
X = np.array([0.5, -1.5, 2.0, 0.25])
Pair = collections.namedtuple("Pair", "first second")
MACHINE_DEPENDENT = {"eigh", "eigh_pencil", "svd", "qr", "partition", "argpartition", "argsort", "generic"}
RNG = np.random.default_rng(0)


@ts.custom_op(name="golden_scale")
def scale(x, *, by):
    return x * by


def control_flow():
    x, seen = X.copy(), []
    while np.abs(x).max() > 0.3:
        x = x / 2 if x[0] > 0.2 else x / 3
        seen.append(x[x > 0.05])
    assert len(seen) < 9, f"{len(seen)} trips"
    print(f"{len(seen)} trips, ending at {x[0]:.3f}")
    last = seen.pop()
    return Pair(seen, last), {"whole": x, "view": x[1:], "maybe": x[0] if x[1] > 0 else None, "text": f"{x[2]:.2f}"}


def effects():
    return RNG.normal(size=3), np.random.default_rng(1).integers(9, size=2), scale(X, by=2.0)


def ops_without_a_spelling():
    """Gradient rules and optimisers make these."""
    weights, velocity = ts.to_tensor(X), ts.to_tensor(X * 2)
    merged_momentum([weights], [ts.to_tensor(X**2)], [velocity], [0.1], mu=0.9)
    items = lists.list_put(lists.list_new(dtype=X.dtype, shape=(4,), kind=ts.to_tensor(X).kind), 0, X)
    return (
        [weights.numpy(), velocity.numpy(), ts.value_and_grad(lambda x: np.cumprod(x).sum())(X)],
        [
            shapes.sum_to(X, 1),
            shapes.contiguous(X) + 1,
            conversion.overwrite(X, -X),
            reductions.recurrence(X, X, axis=0),
        ],
        [lists.list_has(items, 0), lists.list_length(items), lists.list_sizes(items)],
        [lists.list_stack(items), lists.list_concatenate(items), parts.with_part(X * 1j, X, imaginary=False)],
    )


def subslices():
    return slices.subslice(np.argmax(X) * 5, 1, -1, 2, -1, 0, -2)


def cusps():
    return np.linalg.norm(X), ts.value_and_grad(lambda x: np.linalg.norm(x) + np.std(x))(X)


def outputs():
    positive = X[X > 0]
    positive += X[X > 0.1]
    return positive


def roots():
    return ts.grad(lambda p: ts.implicit(lambda x: x**3 - p, np.cbrt(p)).sum())(X)


def the_same_on_every_machine():
    """Signs of eigenvectors, the order within a partition and that of ties all depend on the library's build."""
    a = np.outer(X, X) + np.diag(X**2)
    vectors = [np.linalg.eigh(a)[1], np.linalg.svd(a, full_matrices=False)[0], np.linalg.qr(a)[0]]
    return (
        [np.abs(each) for each in [*vectors, scipy.linalg.eigh(a, a @ a + np.eye(4))[1]]],
        [np.partition(X, 2)[2], np.argpartition(X, 2)[2], np.argsort(X), np.fft.rfft(X), round(float(X[3]) / 3, 2)],
        [np.linalg.eigvalsh(a), ts.value_and_grad(np.linalg.det)(a), signals.convolve(X, X[:2], mode="full")],
    )


def fits():
    return np.polyfit(X, X**3, 2), ts.value_and_grad(lambda x: np.linalg.pinv(np.diag(x)).sum())(np.ones(2))


def orders():
    return sorting.is_sorted(X), sorting.is_sorted(np.sort(X))


def budgets():
    def settle(x):
        while np.abs(x).max() > 0.3:
            x = np.sin(x)
        return x.sum()

    return ts.value_and_grad(settle)(X)


def redraws():
    def diffuse(x):
        rng = np.random.default_rng(0)
        for _ in range(40):
            x = np.sin(x) * rng.random((20, 4)).max(axis=0) + np.exp(-x * x)
        return x.sum()

    return ts.value_and_grad(ts.checkpoint(diffuse))(X)


def handlers():
    x, last = X.copy(), None
    for place in np.arange(40) % 6:
        try:
            x[place] += 1 / int(place)
        except (IndexError, ZeroDivisionError) as error:
            last = error if isinstance(error, LookupError) else last
    try:
        raise last
    except IndexError as error:
        return x, f"{type(error).__name__}: {error}"


class Tagger(ts.nn.Layer):
    """Has what a function without arguments lacks: run-time sizes, modes, methods, guards, views and stores."""

    def __init__(self):
        self.weight = self.tied = ts.Parameter(X)
        self.register_buffer("calls", 0)
        self.tail, self.seen, self.drop = self.weight[2:], np.zeros(4), ts.nn.Dropout().eval()
        self.backwards = self.seen[::-1]

    def forward(self, batch, log):
        if self.training:
            self.calls += 1
        log.append(len(batch["x"]))
        self.seen += batch["x"][0] * self.weight.numpy()
        return batch["x"] * self.weight * (batch["scale"] if self.training else 1)

    def total(self):
        both = [self.tail.sum(), self.backwards[0], self.drop.training]
        return both, both


Ends = collections.namedtuple("Ends", "first last")


class Signatures(ts.nn.Layer):
    """Its methods have the guards, trees and state entries that `Tagger` lacks."""

    def __init__(self):
        self.table, self.drop = np.arange(6.0).reshape(3, 2).T, ts.nn.Dropout()
        self.table.flags.writeable = False
        self.weight = ts.Parameter(X)

    def either(self, x, y):
        first, second = x * 2, x * 3
        return (x[1:] if x[0] > 0 else y[:3]), (first if x[0] > 0 else second), first

    def by_class(self, x):
        return "plain" if isinstance(x, np.ndarray) else "constant" if x.stop_gradient else "variable"

    @ts.to_static(backend="numpy")  # `input_spec` cannot name keywords, so it is saved by way of a call
    def stacked(self, **rows):
        return np.stack(list(rows.values()))

    def laid_out(self, x):
        return x + 1, self.table

    def flattened(self, x):
        return x.ravel("A") + 1

    def slope(self, x):
        return None if x.stop_gradient else (ts.grad((x * x).sum(), x), x.is_leaf)

    def watchful(self, x):
        return (x * self.weight).stop_gradient, self.weight.grad, x[0].item()

    def halvings(self, x):
        seen = []
        while x[0] > 0.1:
            x = x / 2
            seen.append(Ends(x[0], x[-1]))
        return seen, f"{x[0]:.2f}"


def write_signatures(path):
    layer, matrix = Signatures(), ts.InputSpec([None, None], "float64")
    layer.stacked(a=X, b=X + 1)
    specs = {"either": [X, X], "by_class": [X], "laid_out": [matrix], "flattened": [matrix], "halvings": [X]}
    ts.save(layer, path, specs | {"slope": [ts.to_tensor(X)], "watchful": [ts.to_tensor(X)]})


def visit(links, seen, log, i):
    """It has exits, and functions."""

    def depth(k):
        return 0 if links[k] < 0 else 1 + depth(links[k])

    seen[0] += 1
    log.append(i + 0)
    return depth(i)


def observed(fn):
    """The leaves of its result, and what it printed."""

    def flat(x):
        if isinstance(x, dict | list | tuple):
            return [leaf for item in (x.items() if isinstance(x, dict) else x) for leaf in flat(item)]
        return [np.asarray("None" if x is None else x)]

    with contextlib.redirect_stdout(io.StringIO()) as printed, np.errstate(all="ignore"):
        return flat([fn(), printed.getvalue()])


def ops_in(programs):
    return {node.op.name for program in programs for node in program.body.walk()}


def covered():
    return ops_in(program for path in FOLDER.parent.glob("golden_v*/*.tsp") for program in ts.load(path).programs)


def _as_function(sample, path):
    scope = {**LIBRARIES, "given": arguments(sample, "float64")}
    copies = "*[x.copy() if isinstance(x, np.ndarray) else x for x in given]"
    path.write_text(f"{parse(sample.code)[1]}\ndef call():\n    return sample({copies})\n")
    exec(compile(path.read_text(), str(path), "exec"), scope)
    return scope["call"]


def _chosen(candidates, done):
    """Few functions that between them have every op of the candidates."""
    found = {fn: ops_in(v.program for v in freeze(fn, []).methods["forward"].variants) for fn in candidates}
    found = {
        fn: ops for fn, ops in found.items() if fn in (the_same_on_every_machine, fits) or not ops & MACHINE_DEPENDENT
    }
    while found[best := max(found, key=lambda fn: len(found[fn] - done))] - done:
        done |= found[best]
        yield best


def main(name):
    FOLDER.mkdir(exist_ok=True)
    if not (FOLDER / "layer.tsp").exists():
        batch = {"x": ts.InputSpec(["rows", 4], "float64"), "scale": ts.InputSpec([], "float64")}
        ts.save(Tagger(), FOLDER / "layer.tsp", {"forward": [batch, []], "total": []})
    if not (FOLDER / "signatures.tsp").exists():
        write_signatures(FOLDER / "signatures.tsp")
    if not (FOLDER / "exits.tsp").exists():
        ts.save(visit, FOLDER / "exits.tsp", [np.zeros(3, int), X, [], np.int64(0)])
    with tempfile.TemporaryDirectory() as folder:
        usable = [sample for sample in SAMPLES if "raises" not in sample.marks]
        samples = [_as_function(sample, Path(folder, f"sample{k}.py")) for k, sample in enumerate(usable)]
        written = [
            control_flow,
            effects,
            ops_without_a_spelling,
            subslices,
            cusps,
            outputs,
            roots,
            fits,
            handlers,
            orders,
            budgets,
            redraws,
        ]
        chosen = list(_chosen([*written, the_same_on_every_machine, *samples], covered()))
        for k in range(0, len(chosen), 16):
            held, path = types.SimpleNamespace(parts=chosen[k : k + 16]), FOLDER / f"{name}_{k // 16}.tsp"
            if path.exists():
                raise FileExistsError(path)
            ts.save(lambda held=held: [part() for part in held.parts], path, [])
            np.savez_compressed(path.with_suffix(".npz"), *observed(lambda held=held: [part() for part in held.parts]))


if __name__ == "__main__":
    main(*sys.argv[1:])
