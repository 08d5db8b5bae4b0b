"""`tostatic run`: from files and numbers to a call, and from its results to named arrays."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from tostatic_runtime.archive.files import replacing
from tostatic_runtime.archive.model import Variant
from tostatic_runtime.archive.showing import show_signature
from tostatic_runtime.eager import Tensor, no_grad
from tostatic_runtime.ir import Kind
from tostatic_runtime.signature import Input
from tostatic_runtime.signature.rendering import Renderer

Array = np.ndarray[Any, Any]


def parse_number(text: str) -> bool | int | float | complex | None:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    for kind in (int, float, complex):
        with contextlib.suppress(ValueError):
            return kind(text.replace("\N{MINUS SIGN}", "-")) if text.lower() != "j" else None
    return None


def read_input(text: str) -> Any:
    """A number, or the array of a file, in this machine's byte order."""
    if (number := parse_number(text)) is not None:
        return number
    with open(text, "rb") as file:
        try:
            array = np.lib.format.read_array(file)
        except ValueError as error:
            raise ValueError(f"{text} is not a .npy file of numbers: {error}") from None
    return array.astype(array.dtype.newbyteorder("="), order="K", copy=False)


def call(
    method: Any, variants: Sequence[Variant], given: Sequence[Any], on_failure: Callable[[dict[str, Array]], None]
) -> dict[str, Array]:
    """Call the method. Gives the leaves of the result, and then the arguments that it wrote to.

    If it fails or is interrupted once it has changed them, `on_failure` gets those arguments first.
    """
    fitting = [variant for variant in variants if len(_positions(variant)) == len(given)]
    if not fitting:
        raise TypeError(f"{len(given)} inputs were given for {show_signature(method.__name__, variants[0])}")
    arguments = _arguments(fitting, given)
    names = set().union(*map(_written, fitting))
    written = {name: value for name, value in arguments.items() if name in names}
    before = _digests(written)
    try:
        with no_grad():
            result = method(**arguments)
    except BaseException:
        if _digests(written) != before:
            on_failure(_by_name(_named_leaves(written)))
        raise
    return _by_name([*_named_leaves(result), *_named_leaves(written)])


def _digests(arguments: dict[str, Any]) -> list[tuple[str, bytes]]:
    return [(name, hashlib.sha256(array.tobytes()).digest()) for name, array in _named_leaves(arguments)]


def _by_name(leaves: Iterable[tuple[str, Array]]) -> dict[str, Array]:
    arrays: dict[str, Array] = {}
    for name, array in leaves:
        free = (each for k in itertools.count(1) if (each := f"{name}_{k}" if k > 1 else name) not in arrays)
        if arrays.get(name) is not array:
            arrays[next(free)] = array
    return arrays


def _positions(variant: Variant) -> list[int]:
    return [k for k, each in enumerate(variant.signature.inputs) if each.is_argument]


def _arguments(variants: Sequence[Variant], given: Sequence[Any]) -> dict[str, Any]:
    """The arguments by name. Those that were saved as constants are filled in."""
    saved = zip(*([variant.signature.inputs[k] for k in _positions(variant)] for variant in variants), strict=True)
    inputs: Any = dict(zip(_positions(variants[0]), map(_as_declared, given, saved), strict=True))
    code = Renderer()
    return code.compile(["inputs"], code.tree(variants[0].signature.arguments))(inputs)  # type: ignore[no-any-return]


def _as_declared(value: Any, saved: Sequence[Input]) -> Any:
    """Convert a number to the saved type: on a command line, `2` may stand for a float and `1e3` for an int."""
    kinds = {"b": bool, "i": int, "u": int, "f": float, "c": complex}
    declared = [each for each in saved if each.kind is not Kind.WEAK] or saved  # a float also has a variant for ints
    wanted = [kinds[each.dtype.kind] for each in declared if each.dtype.kind in kinds]
    if type(value) in (int, float) and type(value) not in wanted:
        for kind in wanted:
            if kind in (float, complex) or (value % 1 == 0 and kind(value) == value):
                return kind(value)
    return value


def _written(variant: Variant) -> set[str]:
    """The names of the arguments that a call may change."""
    signature = variant.signature
    containers = signature.mutable_arguments()
    stores = itertools.chain(signature.stores, *signature.exits)
    changed = {containers[store.target.detail] for store in stores if not store.is_to_array}
    return {
        name
        for name, tree in zip(signature.arguments.detail.keys, signature.arguments.parts, strict=True)
        for part in tree.walk()
        if part in changed or (part.sort == "input" and part.detail in variant.written)
    }


def _named_leaves(result: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Array]]:
    """The arrays in a result, named by the keys or positions that lead to them. A lone result is `out`."""
    result = result._asdict() if hasattr(result, "_asdict") else result
    result = vars(result) if isinstance(result, SimpleNamespace) else result
    if isinstance(result, dict | list | tuple):
        for key, item in result.items() if isinstance(result, dict) else enumerate(result):
            yield from _named_leaves(item, (*path, str(key) if path or isinstance(result, dict) else f"out{key}"))
    elif result is not None:
        yield ".".join(path) or "out", np.asarray(result._data if isinstance(result, Tensor) else result)


def write_arrays(arrays: dict[str, Array], path: str) -> None:
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:  # np.savez reserves some names
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
