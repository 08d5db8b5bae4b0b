"""Brings the index of a file from an earlier version of the format to the present one."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from .model import EVAL, TRAIN

Json = dict[str, Any]
_MUTABLE = ("list", "deque", "set", "dict", "ordered_dict", "counter")


def migrate(index: Json) -> None:
    if index["version"] == 1:
        index["version"], index["mode"] = 2, TRAIN if index["training"] else EVAL
        for method in index["methods"].values():
            for variant in method["variants"]:
                _variant_from_version_1(variant)


def _variant_from_version_1(variant: Json) -> None:
    variant["modes"] = {None: [TRAIN, EVAL], True: [TRAIN], False: [EVAL]}[variant["training"]]
    for tree in [variant["result"], *(tree for store in variant["stores"] for tree in store[:3])]:
        for part in _walk(tree):
            part[0] = "argument" if part[0] == "container" else part[0]
    for store in variant["stores"]:
        store[3] = "items" if store[0][0] == "argument" else "history" if store[3] else "elements"
    variant["guards"] = list(_guards_of_version_1(variant))


def _guards_of_version_1(variant: Json) -> Iterator[list[Any]]:
    """The guards that version 1 gave by its flags `c_order` and `distinct`, or left to its loader."""
    arrays = {k: each for k, each in enumerate(variant["inputs"]) if each["kind"] == "array"}
    written = [store[0][1] for store in variant["stores"] if store[0][0] == "input"]
    for k, each in arrays.items():
        if variant["c_order"] and each["state"] is None and each["shape"]:
            yield ["c_order", [["input", k]], None, f"{each['name']} is in C order"]
        if k in written:
            yield ["writable", [["input", k]], True, f"{each['name']} is writable"]
    if variant["distinct"] and arrays:
        yield ["distinct", [["input", k] for k in arrays], None, "no two arrays are one object"]
    if written:
        subjects = [["input", k] for k in dict.fromkeys([*written, *arrays])]
        yield ["disjoint", subjects, len(written), "no array that is written overlaps another"]
    if len(written) < len(variant["stores"]):
        count = sum(tree[0] in _MUTABLE for tree in _walk(variant["arguments"])) - 1
        yield ["distinct", [["argument", k] for k in range(count)], None, "no two containers are one object"]


def _walk(tree: list[Any]) -> Iterator[list[Any]]:
    yield tree
    for part in tree[2:]:
        yield from _walk(part)
