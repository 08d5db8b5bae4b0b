"""Guards: what a program assumes of a call. Each applies one of the tests below to objects that the call finds."""

from __future__ import annotations

import contextvars
import enum
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from ..eager import grad_enabled
from ..eager.boxes import Box, unboxed
from ..ir import MAX_INT, Tracking
from ..ops.operands.operand import kind_of
from ..ops.operands.queries import tracking_of
from .layouts import is_row_major
from .overlap import overlapping, overlapping_anywhere
from .trees import Tree


class InFile(enum.Enum):
    """What `save` does with a guard on an argument."""

    IMPLIED = "the tree of the arguments, or the loader, sees to it"
    KEPT = "the file lists it, and each call of the loaded program checks it"
    REFUSED = "the function cannot be saved"


@dataclass(frozen=True, eq=False)
class Test:
    """A guard's predicate: Python over `{0}`, `{1}` or `{all}` of the subjects, `{expected}`, and its `uses`."""

    name: str
    source: str
    in_file: InFile = InFile.REFUSED
    uses: Mapping[str, Any] = field(default_factory=dict)
    on_data: bool = False  # of a Tensor, it takes the array inside

    @property
    def is_variadic(self) -> bool:
        """Whether it relates any number of subjects, and so also holds for fewer."""
        return "{all}" in self.source


class Guard(NamedTuple):
    test: Test
    subjects: tuple[Tree, ...]
    expected: Any
    description: str  # a clause that is true while it holds


@dataclass(frozen=True)
class Miss:
    """What a call gives instead of a result when a guard fails."""

    guard: str


REPORTING_MODES = frozenset(["raise", "call", "print", "log"])  # of `np.errstate`


def _settings_variable() -> contextvars.ContextVar[Any]:
    """The variable in which NumPy keeps `np.errstate`, to tell its default at a glance."""
    changed = contextvars.Context()
    changed.run(np.seterr, all="ignore")
    (settings,) = changed
    return settings


numpy_settings = _settings_variable().get


def keywords_in_order(keywords: Iterable[str], expected: tuple[str, ...]) -> bool:
    """Whether the names in `expected` come in that order among `keywords`."""
    return tuple(name for name in keywords if name in expected) == expected


def is_same_dtype(a: np.dtype[Any], b: np.dtype[Any]) -> bool:
    """`==` takes `longlong` for `int64`, although their scalars are of different classes. It skips metadata."""
    return a == b and a.num == b.num and (a.metadata is b.metadata or repr(a.metadata) == repr(b.metadata))


_IMPLIED, _KEPT = InFile.IMPLIED, InFile.KEPT

ARITY = Test("arity", "len(args) == {expected}", _IMPLIED)
KEYWORDS = Test("keywords", "tuple(kwargs) == {expected}", _IMPLIED)
NO_KEYWORDS = Test("no_keywords", "not kwargs", _IMPLIED)
GRAD_MODE = Test("grad_mode", "{enabled}() is {expected}", _IMPLIED, {"enabled": grad_enabled})
TYPE = Test("type", "type({0}) is {expected}", _IMPLIED)
IS = Test("is", "{0} is {expected}", _IMPLIED)
EQUALS = Test("equals", "{0} == {expected}", _IMPLIED)
LENGTH = Test("length", "len({0}) == {expected}", _IMPLIED)
DTYPE = Test("dtype", "{0}.dtype is {expected} or {same}({0}.dtype, {expected})", _IMPLIED, {"same": is_same_dtype})
SHAPE = Test("shape", "{0}.shape == {expected}", _IMPLIED)
RANK = Test("rank", "{0}.ndim == {expected}", _IMPLIED)
SAME_SIZE = Test("same_size", "{0} == {1}", _IMPLIED)
SAME_OBJECT = Test("same_object", "{0} is {1}", _IMPLIED)
FITS_64_BITS = Test("fits_64_bits", f"{-MAX_INT} <= {{0}} <= {MAX_INT}", _IMPLIED)
# Quicker than the property.
STOPS_GRADIENT = Test(
    "stops_gradient", "(({0}._edge if {0}._view is None else {0}._current_edge()) is None) is {expected}", _IMPLIED
)

SILENT_FLOAT_ERRORS = Test(
    "silent_float_errors",
    "{settings}() is {default} or {modes}.isdisjoint({geterr}().values())",
    _KEPT,
    {
        "settings": numpy_settings,
        "default": contextvars.Context().run(numpy_settings),
        "modes": REPORTING_MODES,
        "geterr": np.geterr,
    },
)
KEYWORD_ORDER = Test("keyword_order", "{in_order}(kwargs, {expected})", _KEPT, {"in_order": keywords_in_order})
KIND = Test("kind", "{kind}({0}) in {expected}", _KEPT, {"kind": lambda x: kind_of(unboxed(x))})
_TRACKING = {"tracking": lambda x: tracking_of(unboxed(x))}
IS_TENSOR = Test("is_tensor", f"({{tracking}}({{0}}) >= {Tracking.TENSOR:d}) is {{expected}}", _KEPT, _TRACKING)
NEEDS_GRADIENT = Test(
    "needs_gradient", f"({{tracking}}({{0}}) >= {Tracking.GRADIENT:d}) is {{expected}}", _KEPT, _TRACKING
)
TRACKING_TESTS = {IS_TENSOR: Tracking.TENSOR, NEEDS_GRADIENT: Tracking.GRADIENT}
NOT_NEGATIVE = Test("not_negative", "{0} >= 0", _KEPT, on_data=True)
C_ORDER = Test("c_order", "{0}.flags.c_contiguous", _KEPT, on_data=True)
F_ORDER = Test("f_order", "{0}.flags.fnc", _KEPT, on_data=True)  # and not also in C order
ROW_MAJOR = Test("row_major", "{0}.flags.c_contiguous or {falls}({0})", _KEPT, {"falls": is_row_major}, on_data=True)
WRITABLE = Test("writable", "{0}.flags.writeable is {expected}", _KEPT, on_data=True)
IS_LEAF = Test("is_leaf", "getattr({0}, 'is_leaf', True) is {expected}", _KEPT)
NO_HOOKS = Test("no_hooks", "not getattr({0}, '_hooks', None)", _KEPT)
NO_GRADIENT = Test("no_gradient", "getattr({0}, '_grad', None) is None", _KEPT)
NOT_TRANSFORMED = Test("not_transformed", "not isinstance({0}, {box})", _KEPT, {"box": Box})
GRAD_ENABLED = replace(GRAD_MODE, name="grad_enabled", in_file=_KEPT)  # where the code can tell
DISTINCT = Test("distinct", "len(set(map(id, ({all},)))) == {count}", _KEPT)
# None of the first `expected` subjects shares memory with another subject.
DISJOINT = Test("disjoint", "{pair}({expected}, {all}) is None", _KEPT, {"pair": overlapping_anywhere})
DISJOINT_ON_CPU = replace(DISJOINT, uses={"pair": overlapping})

KEPT_TESTS = {
    test.name: test
    for test in (
        SILENT_FLOAT_ERRORS,
        KEYWORD_ORDER,
        KIND,
        *TRACKING_TESTS,
        NOT_NEGATIVE,
        C_ORDER,
        F_ORDER,
        ROW_MAJOR,
        WRITABLE,
        IS_LEAF,
        NO_HOOKS,
        NO_GRADIENT,
        NOT_TRANSFORMED,
        GRAD_ENABLED,
        DISTINCT,
        DISJOINT,
    )
}
