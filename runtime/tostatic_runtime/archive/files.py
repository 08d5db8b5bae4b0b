"""The zip around a model: writing it atomically, and reading it at the speed of the disk."""

from __future__ import annotations

import contextlib
import json
import math
import os
import secrets
import stat
import struct
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any

import numpy as np

from ..errors import ConversionError, LoadError, UnsupportedError
from ..ir import tracing
from . import limits
from .data import DTYPES
from .decoding import check_header, decode_model
from .encoding import encode_model
from .migrations import migrate
from .model import Model
from .validity import Invalid, expect

FilePath = str | os.PathLike[str]
Array = np.ndarray[Any, Any]

INDEX = "model.json"
_CHUNK_BYTES = 2**19  # each is still in the cache when its checksum is taken
_LOCAL_HEADER = struct.Struct("<4s22xHH")


@contextlib.contextmanager
def replacing(path: FilePath) -> Iterator[IO[bytes]]:
    """A new file that takes the place of `path` only once it is whole and on the disk."""
    target = os.path.realpath(path)
    folder, name = os.path.split(target)
    partial = os.path.join(folder, f".{name[:64]}.{secrets.token_hex(4)}.partial")
    try:
        with open(partial, "xb") as file:
            with contextlib.suppress(FileNotFoundError):
                mode = os.stat(target).st_mode
                if not stat.S_ISREG(mode):
                    raise (IsADirectoryError if stat.S_ISDIR(mode) else OSError)(f"{target!r} is not a plain file")
                os.fchmod(file.fileno(), stat.S_IMODE(mode))
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, target)
    except OSError as error:
        if error.filename == partial:
            error.filename = os.fspath(path)
        raise
    finally:
        with contextlib.suppress(OSError):
            os.unlink(partial)


def write_model(model: Model, path: FilePath) -> None:
    index, arrays = encode_model(model)
    try:  # so that no file is written which cannot be read
        check_header(index)
        text = json.dumps(index, separators=(",", ":"))
        _check_index_size(len(text))
        decode_model(json.loads(text), arrays)
    except Invalid as fault:
        raise UnsupportedError(f"This program cannot be saved, since {fault}.") from None
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        index["arrays"] = [_write_array(archive, f"arrays/{k}", array) for k, array in enumerate(arrays)]
        archive.writestr(zipfile.ZipInfo(INDEX), json.dumps(index, separators=(",", ":"), allow_nan=False))


def _write_array(archive: zipfile.ZipFile, name: str, array: Array) -> dict[str, Any]:
    member = zipfile.ZipInfo(name)
    member.file_size = array.nbytes
    with archive.open(member, "w") as stream:
        stream.write(_bytes_of(np.ascontiguousarray(array)))
    return {"dtype": array.dtype.name, "shape": list(array.shape), "crc32": member.CRC}


def _bytes_of(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def read_model(path: FilePath) -> Model:
    """Raises OSError if the file cannot be opened, and LoadError if what it holds is at fault."""
    with open(os.fspath(path), "rb") as file, tracing(None):
        try:
            with zipfile.ZipFile(file) as archive:
                index = _read_index(archive, os.fstat(file.fileno()).st_size)
                check_header(index)
                arrays = _read_arrays(archive, file.fileno(), index["arrays"])
            migrate(index)
            return decode_model(index, arrays)
        except Exception as error:  # a wrong type or a missing key anywhere in the index may raise anything
            raise LoadError(f"cannot load {os.fspath(path)}: {_cause(error, file)}") from None


def _cause(error: Exception, file: IO[bytes]) -> str:
    if isinstance(error, Invalid | ConversionError):
        return str(error.args[0])
    if isinstance(error, zipfile.BadZipFile | zlib.error | EOFError | OSError):
        is_zip = os.pread(file.fileno(), 2, 0) == b"PK"
        return f"it is truncated or damaged ({error})" if is_zip else "it is not a saved tostatic program"
    if isinstance(error, ImportError):
        return f"it needs {error.name}, which is not installed"
    if isinstance(error, RecursionError):
        return f"it is nested past the limit of {limits.MOST_NESTING}"
    return f"it is malformed ({type(error).__name__}: {error!s:.200})"


def _read_index(archive: zipfile.ZipFile, file_size: int) -> Any:
    members = archive.infolist()
    expect(INDEX in archive.namelist(), f"it is not a saved tostatic program: it has no {INDEX}")
    unpacked = sum(member.file_size for member in members)
    fault = f"it unpacks to {unpacked} bytes, past the limit of {limits.MOST_EXPANSION} times its size"
    expect(unpacked <= limits.MOST_EXPANSION * file_size + limits.FREE_BYTES, fault)
    methods = {member.compress_type for member in members}
    expect(methods <= {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}, "it is compressed in a way that the format lacks")
    _check_index_size(size := archive.getinfo(INDEX).file_size)
    with archive.open(INDEX) as stream:
        return json.loads(stream.read(size))


def _check_index_size(size: int) -> None:
    expect(size <= limits.MOST_INDEX_BYTES, f"its {INDEX} is past the limit of {limits.MOST_INDEX_BYTES} bytes")


def _read_arrays(archive: zipfile.ZipFile, descriptor: int, records: Sequence[Any]) -> list[Array]:
    def read(k: int) -> Array:
        member, dtype, shape = archive.getinfo(f"arrays/{k}"), DTYPES[records[k]["dtype"]], records[k]["shape"]
        expect(all(type(n) is int for n in shape) and len(shape) <= limits.MOST_AXES, f"array {k} has no valid shape")
        expect(math.prod(shape) * dtype.itemsize == member.file_size, f"array {k} does not have the size of its shape")
        array, checksum = np.empty(shape, dtype), 0
        for chunk in _filled_chunks(archive, descriptor, member, _bytes_of(array)):
            checksum = zlib.crc32(chunk, checksum)
        expect(checksum == member.CRC == records[k]["crc32"], f"it is damaged or altered: array {k} fails its checksum")
        expect(dtype.kind != "b" or array.view(np.uint8).max(initial=0) <= 1, f"array {k} holds an invalid boolean")
        return array

    with ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as pool:
        return list(pool.map(read, range(len(records))))


def _filled_chunks(
    archive: zipfile.ZipFile, descriptor: int, member: zipfile.ZipInfo, memory: memoryview
) -> Iterator[memoryview]:
    """Reads a member into `memory`. A stored one goes straight there, where `zipfile` would copy it twice."""
    with archive.open(member) as stream:  # which checks the member's own header
        _, name_length, extra_length = _LOCAL_HEADER.unpack(
            os.pread(descriptor, _LOCAL_HEADER.size, member.header_offset)
        )
        data_at = member.header_offset + _LOCAL_HEADER.size + name_length + extra_length
        for start in range(0, len(memory), _CHUNK_BYTES):
            chunk = memory[start : start + _CHUNK_BYTES]
            is_stored = member.compress_type == zipfile.ZIP_STORED
            count = os.preadv(descriptor, [chunk], data_at + start) if is_stored else stream.readinto(chunk)  # type: ignore[attr-defined]
            expect(count == len(chunk), "it is truncated")
            yield chunk
