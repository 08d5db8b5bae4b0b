"""The checks round a host call: what later code takes to be constant is looked at before it and after it."""

from __future__ import annotations

import gc
import operator
import sys
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from types import BuiltinMethodType, CellType, FunctionType, MethodType
from typing import Any, NoReturn

import numpy as np

from tostatic_runtime.eager import Tensor
from tostatic_runtime.errors import Source, UnsupportedError
from tostatic_runtime.ir import Descriptor, conform
from tostatic_runtime.signature import Path
from tostatic_runtime.signature.guards import REPORTING_MODES, numpy_settings
from tostatic_runtime.signature.rendering import Renderer

from ..state.journal import CONTAINERS
from ..state.storage import attribute_names
from ..state.values import MISSING
from .roles import exact_value

_CURE = (
    "have the call return it, with `returns=`; or keep it in a bool, an int, a float or an array that the call sets; "
    "or end the converted function at the call."
)


class Frame:
    """The outer objects that a call's barriers use: one input, a list.

    Generated code names it `containers`, which is where `Renderer` looks for an "argument" tree.
    """

    def __init__(self) -> None:
        self._positions: dict[Path, int] = {}
        self._last_stored: dict[Path, Path] = {}

    def position(self, path: Path) -> int:
        return self._positions.setdefault(path, len(self._positions))

    def name(self, path: Path) -> str:
        return f"containers[{self.position(path)}]"

    def scratch(self) -> int:
        """The position of an item in which one node leaves something for another."""
        return self.position(Path("object", None, (), ""))

    def found_again(self, code: Renderer, path: Path) -> str:
        """An expression that takes the last step of `path` anew."""
        return code.step(path, list(map(self.name, path.parents)))

    def last_stored(self, path: Path) -> str:
        """The name of what `path` led to at first, or was last given by a store. A host call may have rebound it."""
        return self.name(self._last_stored.setdefault(path, Path("call", _itself, (path,), path.label)))

    @property
    def path(self) -> Path:
        return Path("call", _listed, tuple(self._positions), "the outer objects of host calls")


def _itself(value: Any) -> Any:
    return value


def _listed(*objects: Any) -> list[Any]:
    return list(objects)


@dataclass(frozen=True)
class CallSite:
    """A host call, for messages."""

    name: str
    source: Source | None

    def refuse(self, change: str, cure: str = _CURE) -> NoReturn:
        cause = f"`{self.name}` {change}, which the converted function uses after this host call."
        raise UnsupportedError(cause, cure, source=self.source)

    def refuse_if_kept(self, what: str, copies: Sequence[Any] | None, counts: list[int]) -> None:
        """Refuse if the call has kept one of these copies, whose `reference_counts` were `counts` before it."""
        if any(map(operator.gt, reference_counts(copies), counts)):
            gc.collect()  # a dead cycle may hold it
            if any(map(operator.gt, reference_counts(copies), counts)):
                cause = f"`{self.name}` keeps {what}, and would miss the converted function's later writes to it."
                cure = "have it keep a copy; or make that object outside the converted function."
                raise UnsupportedError(cause, cure, source=self.source)


def reference_counts(objects: Sequence[Any] | None) -> list[int]:
    return list(map(sys.getrefcount, objects or ()))


class Watches:
    """The generated lines that go before and after one host call."""

    def __init__(self, code: Renderer, site: CallSite) -> None:
        self.code, self.site = code, site
        self.before: list[str] = []
        self.after: list[str] = []

    def _saved(self, expression: str) -> str:
        self.before.append(f"{(name := f'w{len(self.before)}')} = {expression}")
        return name

    def _require(self, holds: str, change: str) -> None:
        self.after.append(f"if not {holds}: {self.code.call(self.site.refuse, self.code.constant(change))}")

    def binding(self, label: str, found: str) -> None:
        """That `found` leads to the same object, or to an equal value."""
        old = self._saved(found)
        alike = self.code.call(_is_alike, old, "new", found)
        self._require(f"((new := {found}) is {old} or {alike})", f"has rebound `{label}`")

    def contents(self, label: str, container: str, free: Collection[Hashable]) -> None:
        """That a container holds the same items, except at the keys in `free`."""
        old = self._saved(self.code.call(_items, container))
        same = self.code.call(_has_same_items, old, container, self.code.constant(free))
        self._require(same, f"has changed the items of `{label}`")

    def deep(self, label: str, found: str, classes: Collection[type]) -> None:
        """That nothing changes inside the object which `found` leads to before the call."""
        held, kinds = self._saved(found), self.code.constant(classes)
        old = self._saved(self.code.call(fingerprint, held, kinds))
        self._require(f"{old} == {self.code.call(fingerprint, held, kinds)}", f"has changed `{label}` in place")

    def not_kept(self, label: str, found: str) -> None:
        """That the call keeps no reference to the objects in the list `found`."""
        counts, what = self._saved(self.code.call(reference_counts, found)), self.code.constant(f"a part of `{label}`")
        self.after.append(self.code.call(self.site.refuse_if_kept, what, found, counts))

    def value(self, found: str, change: str) -> None:
        self._require(f"({found}) == {self._saved(found)}", change)

    def absence(self, cls: type, names: set[str]) -> None:
        holds = f"{self.code.constant(vars(cls).keys())}.isdisjoint({self.code.constant(names)})"
        self._require(f"{holds} == {self._saved(holds)}", f"has added an attribute to `{cls.__name__}`")

    def float_errors(self) -> None:
        """That `np.seterr` has not asked for reports, which a program does not make."""
        settings = self.code.call(numpy_settings)
        is_silent = f"{self.code.constant(REPORTING_MODES)}.isdisjoint({self.code.call(np.geterr)}.values())"
        self._require(f"({settings} is {self._saved(settings)} or {is_silent})", "has changed `np.geterr()`")

    def identity(self, found: str, change: str) -> None:
        self._require(f"({found}) is {self._saved(found)}", change)

    def around(self, call: Callable[..., Any], kept: int | None, returns: Sequence[Descriptor]) -> Callable[..., Any]:
        """`call`, checked. The result takes the frame and then its operands. With `kept`, an error goes there."""
        code = self.code
        code.lines = [*self.before, f"results = {code.call(call, '*operands')}"]
        if kept is not None:
            instead = f"containers[{kept}], results = error, {code.call(_placeholders, code.constant(returns))}"
            code.lines[-1:] = [f"try: {code.lines[-1]}", f"except BaseException as error: {instead}"]
        code.lines += self.after
        return code.compile(["containers", "*operands"], "results")

    def halves(self, position: int) -> tuple[Callable[..., Any], Callable[..., Any]]:
        """The checks as two functions of the frame, to run before and after other nodes. They share one item of it."""
        self.code.lines = [*self.before, "yield ()", *self.after, "yield ()"]
        checks = self.code.compile(["containers"], "")

        def before(frame: list[Any]) -> Any:
            frame[position] = checks(frame)
            return next(frame[position])

        def after(frame: list[Any]) -> Any:
            started, frame[position] = frame[position], None
            return next(started)

        return before, after


def _placeholders(returns: Sequence[Descriptor]) -> tuple[Any, ...]:
    shapes = ([n if isinstance(n, int) and n >= 0 else 0 for n in each.shape] for each in returns)
    return tuple(conform(np.zeros(shape, x.dtype), x.kind) for shape, x in zip(shapes, returns, strict=True))


def _is_equal(old: Any, new: Any) -> bool:
    if isinstance(old, MethodType | BuiltinMethodType):
        return type(old) is type(new) and bool(old == new)
    return old is new or (exact_value(old) or False) == exact_value(new)


def _is_alike(old: Any, new: Any, again: Any) -> bool:
    """A library's property may make another object each time that it is asked, and so cannot be compared."""
    return _is_equal(old, new) or (new is not again and exact_value(new) is None)


def _items(container: Any) -> tuple[Any, ...]:
    if isinstance(container, dict):
        base: Any = OrderedDict if isinstance(container, OrderedDict) else dict  # each has an order of its own
        return *base.keys(container), *base.values(container)
    return (*(list.__iter__(container) if isinstance(container, list) else container or ()),)


def _has_same_items(old: Sequence[Any], container: Any, free: Collection[Hashable]) -> bool:
    if len(new := _items(container)) != len(old):
        return False
    if all(map(operator.is_, old, new)):
        return True
    keys = [*[MISSING] * len(container), *new[: len(container)]] if isinstance(container, dict) else range(len(new))
    return all(key in free or _is_equal(a, b) for key, a, b in zip(keys, old, new, strict=True))


def fingerprint(
    value: Any, classes: Collection[type], outer: Collection[int] = (), *, reads_arrays: bool = True
) -> list[Any]:
    """A key that changes with any part of `value`. It enters instances of `classes`, but no id in `outer`."""
    found, waiting, seen = list[Any](), [value], set(outer)
    while waiting:
        part = waiting.pop()
        if isinstance(part, int | float | str | np.generic):
            found.append((type(part), part if part == part else None))
        elif found.append(id(part)) or id(part) not in seen:  # type: ignore[func-returns-value]
            seen.add(id(part))
            found.append(_data_of(part) if reads_arrays or not isinstance(part, np.ndarray) else None)
            waiting += _children(part, classes)
    return found


def _data_of(part: Any) -> Any:
    if isinstance(part, Tensor):
        return part._version
    return part.tobytes() if isinstance(part, np.ndarray) else len(part) if type(part) in CONTAINERS else None


def _children(part: Any, classes: Collection[type]) -> Sequence[Any]:
    if isinstance(part, (tuple, *CONTAINERS)):
        return _items(part)
    if type(part) not in classes:
        return ()
    if isinstance(part, FunctionType):
        return part.__closure__ or ()
    if isinstance(part, CellType):
        return [part.cell_contents] if part != CellType() else []
    return [x for name in attribute_names(part) for x in (name, object.__getattribute__(part, name))]
