"""Writes a model and its weights, so that a failed export leaves the files of the last one as they were."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
import onnx

from tostatic_runtime.archive.files import replacing

_LARGEST_FILE = 2**31 - 2**26  # protobuf's limit, less room for the nodes
_ALIGNMENT = 4096  # a runtime can map a weight that starts on a page

Weights = Mapping[str, np.ndarray[Any, Any]]


def write(model: onnx.ModelProto, weights: Weights, path: str | os.PathLike[str]) -> None:
    """`weights` has the data that the model's initializers lack. If one file cannot hold it, it goes to a second."""
    empty = [(tensor, weights[tensor.name]) for tensor in _initializers(model.graph) if tensor.name in weights]
    if model.ByteSize() + sum(array.nbytes for _, array in empty) <= _LARGEST_FILE:
        for tensor, array in empty:
            tensor.raw_data = _little_endian(array).tobytes()
        with replacing(path) as file:
            onnx.save_model(model, file, "protobuf")
        return
    data = Path(f"{os.path.realpath(path)}.data")
    with contextlib.ExitStack() as after, replacing(path) as file:
        partial = _hidden(data, "partial")
        after.callback(partial.unlink, missing_ok=True)
        with open(partial, "xb") as data_file:
            for tensor, array in empty:
                _write_weight(tensor, array, data_file, data.name)
            onnx.save_model(model, file, "protobuf")
            for each in (data_file, file):
                each.flush()
                os.fsync(each.fileno())
        if data.is_dir():
            raise IsADirectoryError(f"{str(data)!r} is not a plain file")
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(data, partial)
        # Two files cannot be renamed at once. The old model goes first, so it is never seen with the new weights.
        after.enter_context(_set_aside(Path(os.path.realpath(path))))
        after.enter_context(_set_aside(data))
        os.replace(partial, data)


def _initializers(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                yield from _initializers(attribute.g)


def _little_endian(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    return np.ascontiguousarray(array, array.dtype.newbyteorder("<"))


def _write_weight(tensor: onnx.TensorProto, array: np.ndarray[Any, Any], file: IO[bytes], location: str) -> None:
    file.write(bytes(-file.tell() % _ALIGNMENT))
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, "offset": file.tell(), "length": array.nbytes}.items():
        tensor.external_data.add(key=key, value=str(value))
    file.write(_little_endian(array).data)


def _hidden(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name[:64]}.{secrets.token_hex(4)}.{suffix}")


@contextlib.contextmanager
def _set_aside(path: Path) -> Iterator[None]:
    """Free a name for a new file. On an error, what was there comes back."""
    old, existed = _hidden(path, "old"), os.path.lexists(path)
    try:
        if existed:
            os.rename(path, old)
        yield
    except BaseException:
        if os.path.lexists(old) or not existed:
            path.unlink(missing_ok=True)
        if os.path.lexists(old):
            os.rename(old, path)
        raise
    old.unlink(missing_ok=True)
