"""What goes in and out of an exported graph, and what is refused."""

import inspect
import sys

import numpy as np
import pytest

import tostatic as ts
from tostatic import nn

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

from export.running import assert_agrees, exported, outcome_of  # noqa: E402

rng = np.random.default_rng(0)
VECTOR, COUNT = ts.InputSpec([None], "float64"), ts.InputSpec([], "int64")


def graph_in(folder):
    return onnx.load(folder / "model.onnx").graph


def nodes_of(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from nodes_of(attribute.g)


def sizes_of(value):
    return [dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim]


class Transformer(nn.Layer):
    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(11, 8), nn.LayerNorm(8)
        self.attention = nn.MultiHeadAttention(8, 2)
        self.mlp = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Dropout(), nn.Linear(16, 8))

    def forward(self, tokens):
        h = self.embedding(tokens)
        h = h + self.attention(self.norm(h))
        return nn.functional.softmax((h + self.mlp(h)) @ self.embedding.weight.T)


def convolutional():
    features = [nn.Conv2D(2, 3, 3, padding=1), nn.BatchNorm2D(3), nn.ReLU(), nn.MaxPool2D(2)]
    return nn.Sequential(*features, nn.Conv2D(3, 2, 2, stride=2), nn.AvgPool2D(2), nn.Sigmoid())


@pytest.mark.parametrize(
    ("make", "shape", "dtype"),
    [
        (Transformer, ["batch", "time"], "int64"),
        (convolutional, [None, 2, 8, 8], "float32"),
        (lambda: nn.LSTM(3, 4), ["batch", "time", 3], "float32"),
        (lambda: nn.GRU(3, 4, 2, "bidirectional"), ["batch", "time", 3], "float32"),
    ],
)
def test_layers_at_any_size(make, shape, dtype, tmp_path):
    ts.seed(0)
    layer = make()
    layer.eval()
    run = exported(layer, tmp_path, [ts.InputSpec(shape, dtype)])
    for sizes in [(1, 1), (3, 7), (2, 30)]:
        x = rng.uniform(0, 4, [n if type(n) is int else sizes[k] for k, n in enumerate(shape)]).astype(dtype)
        assert_agrees(run(x), outcome_of(layer, x))


def test_weights_keep_their_names_and_are_stored_once(tmp_path):
    layer = Transformer()
    layer.eval()
    exported(layer, tmp_path, [ts.InputSpec(["batch", 4], "int64", "ids")])
    graph = graph_in(tmp_path)
    assert sorted(t.name for t in graph.initializer if t.name[0] != "%") == sorted(layer.state_dict())
    assert [(x.name, sizes_of(x)) for x in graph.input] == [("ids", ["batch", 4])]
    assert [(x.name, sizes_of(x)) for x in graph.output] == [("output", ["batch", 4, 11])]
    assert {node.domain for node in nodes_of(graph)} == {""}


def test_a_loaded_program(tmp_path):
    layer, x = nn.Sequential(nn.Linear(3, 2), nn.Dropout(), nn.Tanh()), rng.random((5, 3), np.float32)
    ts.save(layer, tmp_path / "model.tsp", [ts.InputSpec([None, 3])])
    loaded = ts.load(tmp_path / "model.tsp", backend="numpy")
    loaded.eval()
    layer.eval()
    assert_agrees(exported(loaded, tmp_path)(x), outcome_of(layer, x))


def test_nested_arguments_and_results(tmp_path):
    def fn(output, pair, scale, options):
        return {"sum": pair["a"] + pair["b"][0] * scale, "same": (pair["b"], output)}

    a, b, c = rng.random((3, 2))
    static = ts.to_static(fn, backend="numpy")
    static(a, {"b": [b], "a": c}, 2.0, None)
    assert_agrees(exported(static, tmp_path)(c, a, b), outcome_of(fn, c, {"b": [a], "a": b}, 2.0, None))
    assert [x.name for x in graph_in(tmp_path).output] == ["output_sum", "output_same_0_0", "output_same_1"]


def test_a_written_argument_is_a_further_output(tmp_path):
    def clip(x, limit):
        if x.max() > limit:
            x[x > limit] = limit
        return x[:2]

    run = exported(clip, tmp_path, [VECTOR, COUNT])
    for limit in (1, 9):
        x = np.array([3.0, 0.0, 2.0])
        assert_agrees(run(x, limit), [clip(x, limit), x])
    assert [x.name for x in graph_in(tmp_path).output] == ["output", "x_out"]


def test_a_sum_of_arrays_fails_only_where_it_is_a_number(tmp_path):
    def fn(x, n):
        return sum([x * i for i in range(n)])

    run = exported(fn, tmp_path, [VECTOR, COUNT])
    assert_agrees(run(np.ones(2), 4), [fn(np.ones(2), 4)])
    with pytest.raises(Exception, match="is the number 0 here"):
        run(np.ones(2), 0)


def test_sizes_of_one_name_must_be_equal(tmp_path):
    run = exported(lambda a, b: a + b, tmp_path, [ts.InputSpec(["n"], "float64")] * 2)
    with pytest.raises(Exception, match="the sizes named n differ"):
        run(np.ones(3), np.ones(1))


def test_a_failed_check_names_its_error_and_line(tmp_path):
    def fn(x, n):
        assert n >= 0, "n counts things"
        return x * int(n) ** 2

    run = exported(fn, tmp_path, [VECTOR, COUNT])
    line = fn.__code__.co_firstlineno + 1
    with pytest.raises(Exception, match=f"AssertionError: n counts things at test_onnx_models.py:{line} "):
        run(np.ones(2), -1)
    with pytest.raises(Exception, match="OverflowError"):
        run(np.ones(2), 2**32)


def appends_on_some_trips(x, n):
    rows = [x]
    for i in range(n):
        if i % 2:
            rows.append(x * i)
    return np.stack(rows)


def appends_to_its_last_item(x, n):
    rows = [x]
    for _ in range(n):
        if rows[-1].sum() > 9:
            break
        rows.append(rows[-1] + 1)
    return np.stack(rows)


@pytest.mark.parametrize("fn", [appends_on_some_trips, appends_to_its_last_item])
def test_an_append_only_list_is_a_scan_output(fn, tmp_path):
    exported(fn, tmp_path, [VECTOR, COUNT])
    (loop,) = (node for node in nodes_of(graph_in(tmp_path)) if node.op_type == "Loop")
    assert len(loop.output) > len(loop.input[2:])
    assert not {"Concat", "ScatterND", "SequenceInsert"} & {node.op_type for node in nodes_of(loop.attribute[0].g)}


def prints(x):
    print(x)  # refused: print
    return x


def draws(x):
    return x + rng.normal(size=3)  # refused: random


def calls_python(x):
    return ts.host_call(sorted, x, returns=VECTOR)  # refused: Python


def transforms(x):
    return abs(np.fft.fft(x))  # refused: complex128


def decomposes(x):
    return np.linalg.eigh(np.outer(x, x))  # refused: eigh


def partitions(x):
    return np.argpartition(x, 1)  # refused: np.argsort


def returns_a_ragged_list(x):
    rows = []
    while x.sum() > 1:  # refused: np.stack
        rows.append(x := x / 2)
    return rows


def returns_either(x):
    return x if x[0] > 0 else None  # refused: depends on the path


def always_raises(x):
    return x[5]  # refused: IndexError


def keeps_state(x):
    TOTAL[:] += x  # refused: TOTAL
    return x


def catches(x):
    try:
        return x[int(x[0])]  # refused: with `if`
    except IndexError:
        return x[0]


def recurses(x):
    return x if x.sum() < 1 else 2 * recurses(x / 2)  # refused: recursion


TOTAL = np.zeros(3)
REFUSED = [prints, draws, calls_python, transforms, decomposes, partitions, returns_a_ragged_list, returns_either]


@pytest.mark.parametrize("fn", [*REFUSED, always_raises, keeps_state, catches, recurses])
def test_what_onnx_cannot_say_is_refused_at_its_line(fn, tmp_path):
    lines, first = inspect.getsourcelines(fn)
    (offset,) = (k for k, line in enumerate(lines) if "# refused" in line)
    static = ts.to_static(fn, backend="numpy")
    static.explain(np.ones(3))  # captures it
    with pytest.raises(ts.UnsupportedError) as caught:
        ts.export_onnx(static, tmp_path / "model.onnx")
    assert caught.value.source.line == first + offset
    assert lines[offset].split("refused: ")[1].strip() in caught.value.args[0] + caught.value.cure
    assert not list(tmp_path.iterdir())


def test_the_deepest_nesting_that_loads(tmp_path):
    def first_above(x, levels):
        if not levels:
            return x * 0.0
        return np.cumsum(x) * levels if x[0] > levels else first_above(x, levels - 1)  # too heavy to become a select

    assert exported(first_above, tmp_path, [np.ones(2), 31])([2.5, 1.0])[0].tolist() == [5.0, 7.0]
    with pytest.raises(ts.LimitError, match="31 branches"):
        ts.export_onnx(first_above, tmp_path / "model.onnx", [np.ones(2), 32])


def test_a_layer_that_is_training_is_refused(tmp_path):
    for layer in (nn.Dropout(), nn.BatchNorm2D(2)):
        with pytest.raises(ts.UnsupportedError, match=r"\.eval\(\)"):
            ts.export_onnx(layer, tmp_path / "model.onnx", [ts.InputSpec([2, 2, 2, 2])])


def test_without_the_onnx_package(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ModuleNotFoundError, match="pip install onnx"):
        ts.export_onnx(abs, tmp_path / "model.onnx")
