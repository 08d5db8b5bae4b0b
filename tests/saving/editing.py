"""Reads a saved file's index, and writes the file again with another, as a valid zip."""

import json
import zipfile


def members_of(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def index_of(path):
    return json.loads(members_of(path)["model.json"])


def write_zip(path, members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(name, data)


def write_index(path, index, like=None):
    write_zip(path, members_of(like or path) | {"model.json": json.dumps(index)})


def variant_of(index):
    return index["methods"]["forward"]["variants"][0]


def write_program(path, *nodes):
    """Give the saved function of one argument, which is value 0, these nodes. It returns the last one's result."""
    index = index_of(path)
    nodes = [{"out": 1, "in": [], **node} for node in nodes]
    variant_of(index)["body"] = {"args": 1, "nodes": nodes, "yields": [len(nodes)]}
    write_index(path, index)


def const(value):
    return {"op": "const", "value": value}


def op(name, *operands, **attrs):
    return {"op": name, "in": operands, "attrs": attrs}
