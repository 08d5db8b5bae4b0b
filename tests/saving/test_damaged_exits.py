"""Files whose landing pads, exits or objects are not what they should be."""

import numpy as np
import pytest

import tostatic as ts
from saving.editing import const, index_of, op, variant_of, write_index

X, RNG = np.arange(3.0), np.random.default_rng(0)
ERRORS = [{"error": "IndexError"}]
FAILURE = {"error": ERRORS[0], "message": None}
DRAW = {"method": "random", "template": ["tuple", ["tuple"], ["tuple"]], "results": []}
APPEND = [[["argument", 0], ["list", [], ["output", 0]], ["constant", True], "items"]]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Its values 0 and 1 are an array and a generator."""
    ts.save(lambda x, log: RNG.random() * x, path := tmp_path_factory.mktemp("exits") / "model.tsp", [X, []])
    return path


def block(args, nodes, yields):
    return {"args": args, "nodes": [{"in": [], "out": 1, **node} for node in nodes], "yields": yields}


def pad(yields=(), nodes=(), **attrs):
    return {**op("on_error", **{"to": 0, **attrs}), "out": 0, "blocks": [block(1, nodes, yields)]}


def attempt(nodes, handler, label=1):
    return {**op("try", label=label), "out": 0, "blocks": [block(0, nodes, []), handler]}


def statement(name, *operands, **attrs):
    return {**op(name, *operands, **attrs), "out": 0}


def load(original, path, nodes, **parts):
    index = index_of(original)
    variant_of(index).update(body=block(2, nodes, [0]), result=["output", 0], **parts)
    write_index(path, index, like=original)
    return ts.load(path, backend="numpy")


DAMAGE = {
    "a label of no try": ("leads to no handler", [pad(to=1)], []),
    "a handler that leads to itself": ("no handler", [attempt([pad(to=1)], block(0, [pad(to=1)], []))], []),
    "the caller's label": ("wrong blocks", [attempt([], block(0, [], []), label=0)], []),
    "too few for the handler": ("does not fit its handler", [attempt([pad(to=1)], block(1, [], []))], []),
    "pads of two types": ("must agree", [attempt([pad([0], to=1), pad([1], to=1)], block(1, [], []))], []),
    "stores for a handler": ("not for it", [attempt([pad([0], to=1, written=[0])], block(1, [], []))], []),
    "trackings": ("not for it", [pad([0], written=[0], trackings=[{"tracking": "tensor"}])], []),
    "no such input": ("no item 5", [pad([0], written=[5])], []),
    "one input twice": ("twice", [pad([0, 0], written=[0, 0])], []),
    "a write to a generator": ("a pad writes", [pad([0], written=[1])], []),
    "a write of a number": ("a pad writes", [const(1.0), pad([2], written=[0])], []),
    "a write of another size": ("a pad writes", [op("concatenate", 0, 0, axis=0), pad([2], written=[0])], []),
    "values for no exit": ("for no exit", [pad([0])], []),
    "no such exit": ("no item 1", [pad([0], exit=1)], [APPEND]),
    "an exit of no pad": ("no pad takes", [], [APPEND]),
    "too few for the exit": ("names no value", [pad([], exit=0)], [APPEND]),
    "two counts for one exit": ("pads differ", [pad([0], exit=0), pad([0, 0], exit=0)], [APPEND]),
    "an exit to an array": ("no target", [pad([0], exit=0)], [[[["input", 0], *APPEND[0][1:3], "elements"]]]),
    "a draw from an error": ("no generator", [pad([], [statement("draw", 2, **DRAW)])], []),
    "a draw from nothing": ("no generator", [op("no_error"), statement("draw", 2, **DRAW)], []),
    "raising a generator": ("given a generator", [statement("reraise", 1, classes=ERRORS)], []),
    "catching a generator": (
        "given a generator",
        [attempt([pad([1], to=1)], block(1, [op("error_matches", 3, classes=ERRORS)], []))],
        [],
    ),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_damage_is_refused(name, original, path):
    cause, nodes, exits = DAMAGE[name]
    with pytest.raises(ts.LoadError, match=cause):
        load(original, path, nodes, exits=exits)


def test_a_sound_pad_is_taken(original, path):
    nodes = [op("negative", 0), pad([2, 2], written=[0], exit=0), const(False), statement("check", 4, **FAILURE)]
    with pytest.raises(IndexError):
        load(original, path, nodes, exits=[APPEND])(x := X.copy(), log := [])
    np.testing.assert_array_equal([x, *log], [-X, -X])


def test_a_try_that_no_pad_leads_to(original, path):
    array = [{"kind": "array"}, None, {"dtype": "float64"}, [None], {"tracking": "plain"}]
    node = attempt([pad()], block(1, [op("negative", 3)], [])) | {"parameters": [array]}
    assert load(original, path, [node])(X, []).tolist() == X.tolist()


def test_raising_no_error_is_an_error(original, path, backend):
    load(original, path, [op("no_error"), statement("reraise", 2, classes=[])])
    with pytest.raises(TypeError):
        ts.load(path, backend=backend)(X, [])
