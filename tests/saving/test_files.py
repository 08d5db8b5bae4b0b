"""The file itself: atomic writing, damage, the limits, and programs that break an op's contract."""

import json
import os
import signal
import subprocess
import sys
import tracemalloc
import zipfile

import numpy as np
import pytest

import tostatic as ts
from saving.editing import const, index_of, members_of, op, variant_of, write_index, write_program, write_zip
from tostatic_runtime.archive import limits

X = np.arange(6.0).reshape(2, 3)
WEIGHTS = np.linspace(0, 1, 3)
FLOAT, ARRAY = {"dtype": "float64"}, {"kind": "array"}


@pytest.fixture
def saved(path):
    ts.save(lambda x: x * WEIGHTS, path, [X])
    return path


@pytest.fixture
def blank(path):
    ts.save(lambda x: x + 1, path, [ts.InputSpec([None, 3], "float64")])
    return path


def assert_refused(path, cause):
    with pytest.raises(ts.LoadError, match=cause):
        ts.load(path)


def test_it_holds_json_and_raw_arrays_and_is_repeatable(saved):
    members, first = members_of(saved), saved.read_bytes()
    assert list(members) == ["arrays/0", "model.json"] and members["arrays/0"] == WEIGHTS.tobytes()
    assert os.path.dirname(__file__).encode() not in first
    ts.save(ts.load(saved), saved)
    assert saved.read_bytes() == first


@pytest.mark.parametrize("how", ["signal.SIG_IGN", "signal.SIG_DFL"], ids=["the write fails", "the process is killed"])
def test_an_interrupted_save_leaves_the_old_file(how, saved):
    before = saved.read_bytes()
    script = f"""
import resource, signal, numpy as np, tostatic as ts
save, weights = ts.save, np.ones(10**6)
signal.signal(signal.SIGXFSZ, {how})
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))
save(lambda x: x * weights, {str(saved)!r}, [ts.InputSpec([])])"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert saved.read_bytes() == before
    if how == "signal.SIG_IGN":
        assert "File too large" in done.stderr and list(saved.parent.iterdir()) == [saved]
    else:
        assert done.returncode == -signal.SIGXFSZ


def test_saving_again_keeps_links_and_permissions(saved, tmp_path):
    link = tmp_path / "link.tsp"
    link.symlink_to(saved)
    saved.chmod(0o640)
    ts.save(lambda x: -x, link, [X])
    assert link.is_symlink() and saved.stat().st_mode & 0o777 == 0o640
    np.testing.assert_array_equal(ts.load(saved, backend="numpy")(X), -X)


def test_paths_that_cannot_be_used(tmp_path):
    with pytest.raises(FileNotFoundError, match="model.tsp"):
        ts.save(lambda x: x, tmp_path / "missing" / "model.tsp", [X])
    with pytest.raises(IsADirectoryError):
        ts.save(lambda x: x, tmp_path, [X])
    with pytest.raises(FileNotFoundError):
        ts.load(tmp_path / "missing.tsp")


def test_loading_takes_little_more_memory_than_the_arrays(path):
    layer = ts.nn.Linear(2048, 2048)
    ts.save(layer, path, [ts.InputSpec([1, 2048])])
    tracemalloc.start()
    ts.load(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert path.stat().st_size < peak < 1.1 * path.stat().st_size


def test_a_file_that_was_zipped_again_still_loads(saved):
    write_zip(saved, members_of(saved), zipfile.ZIP_DEFLATED)
    np.testing.assert_array_equal(ts.load(saved, backend="numpy")(X), X * WEIGHTS)


def test_every_truncation(saved):
    whole = saved.read_bytes()
    for length in range(2, len(whole), 7):
        saved.write_bytes(whole[:length])
        assert_refused(saved, "truncated")


def test_no_changed_byte_changes_the_result(saved):
    whole, refused, contents = saved.read_bytes(), 0, sum(map(len, members_of(saved).values()))
    for position in range(len(whole)):
        saved.write_bytes(whole[:position] + bytes([whole[position] ^ 0x11]) + whole[position + 1 :])
        try:
            np.testing.assert_array_equal(ts.load(saved, backend="numpy")(X), X * WEIGHTS)
        except ts.LoadError:
            refused += 1
    assert refused > contents


def test_an_array_that_was_swapped(saved):
    write_zip(saved, members_of(saved) | {"arrays/0": (WEIGHTS + 1).tobytes()})
    assert_refused(saved, "altered: array 0")


def test_foreign_files(path):
    for content in (b"", b"text", b"\x80\x04N."):
        path.write_bytes(content)
        assert_refused(path, "not a saved tostatic program")
    for members in ({"x.npy": b""}, {"model.json": "[]"}, {"model.json": '{"format": "other"}'}):
        write_zip(path, members)
        assert_refused(path, "not a saved tostatic program")


def test_a_newer_version(path):
    write_zip(path, {"model.json": json.dumps({"format": "tostatic", "version": limits.VERSION + 1})})
    assert_refused(path, "newer than this tostatic")


def test_the_limit_on_unpacked_size(saved):
    write_zip(saved, members_of(saved) | {"arrays/0": bytes(10**7)}, zipfile.ZIP_DEFLATED)
    assert_refused(saved, "unpacks to")


def test_the_limit_on_ops(blank, monkeypatch):
    monkeypatch.setattr(limits, "MOST_OPS", 50)
    write_program(blank, *[op("negative", 0)] * 51)
    assert_refused(blank, "more than 50 ops")
    with pytest.raises(ts.UnsupportedError, match="more than 50 ops"):
        ts.save(lambda x: [np.sin(x + k) for k in range(4) for _ in range(4) for _ in range(4)], blank, [X])


def nested_loops(depth):
    """Each carries a vector that grows, so that its body has to be built twice."""

    def loop(level, first):
        body = {"args": 2, "nodes": [{**op("concatenate", first + 1, 0, axis=0), "out": 1}], "yields": [2, first + 2]}
        if level < depth:
            body["nodes"].append(loop(level + 1, first + 3))
        return {"op": "while", "in": [1, 2, 0], "blocks": [body], "out": 1}

    return {"args": 1, "nodes": [{**const(n), "in": [], "out": 1} for n in (3, True)] + [loop(1, 3)], "yields": [0]}


@pytest.mark.parametrize(("depth", "cause"), [(3, None), (14, "would take too long"), (101, "nested past the limit")])
def test_the_limits_on_nesting(depth, cause, blank):
    index = index_of(blank)
    variant_of(index)["body"] = nested_loops(depth)
    write_index(blank, index)
    assert_refused(blank, cause) if cause else ts.load(blank)


def test_json_that_is_nested_without_end(path):
    write_zip(path, {"model.json": "[" * 10**5})
    assert_refused(path, "nested past the limit")


def test_sizes_cannot_be_made_to_grow_without_bound(blank):
    squares = [op("multiply", k, k, weak=True) for k in range(3, 60)]
    write_program(blank, op("size", 0, axis=0), const(1), op("add", 1, 2, weak=True), *squares)
    with pytest.raises(OverflowError):
        ts.load(blank, backend="numpy")(X)


def generic(function):
    return op("generic", 0, function=function, template=["tuple", ["tuple", ["operand", 0]], ["tuple"]], results=[])


@pytest.mark.parametrize(
    "nodes",
    [
        [op("negative", 1)],
        [op("host", 0)],
        [op("os.system", 0)],
        [generic("os.system")],
        [generic("numpy.load")],
        [generic("numpy.lib.stride_tricks.as_strided")],
        [op("add", 0)],
        [op("add", 0, 0, weak=True)],
        [op("add", 0, 0, out=0)],
        [op("size", 0, axis=2)],
        [op("size", 0, axis=-1)],
        [op("cumsum", 0, axis=5)],
        [op("sum", 0, axes=[1, 1])],
        [op("transpose", 0, axes=[0, 0])],
        [op("index", 0, key=[0, 3])],
        [op("index", 0, key=[0, "?"])],
        [op("index", 0, key=[0, [0, 2**70, 1]])],
        [const(0.5), op("index", 0, 1, key=[0, "?"])],
        [op("gather", 0, 0)],
        [const(2), const(2), op("sum_to", 0, 1)],
        [const(2**30), op("broadcast", 0, 1, 1, 1)],
        [const(2**63)],
        [const("text")],
        [op("cast", 0, dtype={"dtype": "object"}, kind=ARRAY)],
        [op("cast", 0, dtype=FLOAT, kind={"kind": "list"})],
        [const(1), op("cast", 1, dtype={"dtype": "int8"}, kind={"kind": "weak"})],
        [op("list_length", 0)],
        [op("list_new", dtype=FLOAT, shape=[], kind=ARRAY), op("negative", 1)],
        [op("list_new", dtype=FLOAT, shape=[2], kind={"kind": "scalar"})],
        [op("list_new", dtype=FLOAT, shape=[], kind=ARRAY), const(0), op("list_put", 1, 2, 0)],
        [op("scatter_with", 0, 0, 0, function="save")],
        [{"op": "if", "in": [0], "blocks": [{"args": 0, "nodes": [], "yields": [0]}] * 2}],
    ],
    ids=lambda nodes: json.dumps(nodes[-1])[7:70],
)
def test_a_node_that_breaks_its_contract(nodes, blank):
    write_program(blank, *nodes)
    assert_refused(blank, "cannot load")


@pytest.mark.parametrize(
    "result",
    [
        ["output", 1],
        ["container", 0],
        ["column", 0],
        ["dict", ["a", "b"], ["output", 0]],
        ["view", ["index", [["key", [0, [0, 2**70, 1]]]]], ["input", 0]],
        ["view", ["negative", []], ["input", 0]],
        ["list", [], ["run", None, ["constant", 1], ["output", 0]]],
        ["text", [[1, "", ""]], ["output", 0]],
    ],
    ids=lambda result: result[0],
)
def test_a_result_that_cannot_be_built(result, blank):
    index = index_of(blank)
    variant_of(index)["result"] = result
    write_index(blank, index)
    assert_refused(blank, "tree|view")


@pytest.mark.parametrize("part", ["state", "op"])
def test_a_generator_cannot_be_put_out_of_its_bounds(part, path):
    rng = np.random.RandomState(0)
    ts.save(lambda: rng.rand(), path, [])
    index = index_of(path)
    if part == "state":
        index["state"][0]["generator"]["state"]["state"]["pos"] = 10**6
    else:
        variant_of(index)["body"]["nodes"][0]["attrs"]["method"] = "set_state"
    write_index(path, index)
    assert_refused(path, "out of range|set_state")


@pytest.mark.parametrize(
    "nodes",
    [
        [const(5), const(3), op("sum_to", 0, 1, 2)],
        [const(5), op("windows", 0, 1, axis=0)],
        [op("concatenate", 0, 0, axis=0), op("recurrence", 0, 1, axis=0)],
        [op("concatenate", 0, 0, axis=0), op("overwrite", 0, 1)],
        [op("index", 0, key=[7, 0])],
        [const(4), op("reshape", 0, 1, 1)],
        [op("list_new", dtype=FLOAT, shape=[3], kind=ARRAY), const(0), op("list_get", 1, 2)],
        [
            op("list_new", dtype=FLOAT, shape=[None, 3], kind=ARRAY),
            const(2),
            op("list_put", 1, 2, 0),
            op("list_stack", 3),
        ],
        [op("size", 0, axis=0), const(2**31), op("multiply", 1, 2, weak=True), op("broadcast", 2, 3, 3)],
        [
            op("size", 0, axis=0),
            const(2**63 - 3),
            op("add", 1, 2),
            op("broadcast", 2, 3),
            op("concatenate", 4, 4, axis=0),
        ],
        [op("size", 0, axis=0), const(2**63 - 1), op("multiply", 1, 2), op("broadcast", 2, 3)],
    ],
    ids=lambda nodes: nodes[-1]["op"],
)
def test_what_only_the_running_program_can_know_is_checked_then(nodes, blank, backend):
    write_program(blank, *nodes)
    with pytest.raises((ValueError, IndexError, MemoryError)):
        ts.load(blank, backend=backend)(X)
