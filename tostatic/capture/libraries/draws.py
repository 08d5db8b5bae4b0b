"""Stages calls on random generators, finding the type of each draw from a scratch generator."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import optree

from tostatic_runtime.errors import HostCallCure, UnsupportedError
from tostatic_runtime.ir import INT, OBJECT, Descriptor, Kind, Value, describe, sizes, tracing
from tostatic_runtime.ir.descriptor import WEAK_DTYPES
from tostatic_runtime.ops.primitives.draws import GENERATORS, MAKERS, STREAMS, draw, new_generator
from tostatic_runtime.ops.primitives.generic import Template, template_of

from ..boundary.environment import current_environment, environment_of
from ..boundary.host import as_numpy
from ..control.host_calls import call_observer
from ..semantics import calls, operands
from ..semantics.iteration import StagedRange
from ..semantics.replacements import loads_attributes
from ..state.arrays import Traced, constant_if_known, handle
from ..state.storage import new
from ..state.trace import current
from ..state.values import Opaque
from .draw_samples import sample_arguments
from .reparameterize import reparameterized

_LARGEST_POPULATION = 100_000


class Draw:
    """A method of a generator, as converted code holds it."""

    def __init__(self, generator: Any, name: str) -> None:
        self.generator, self.name, self.__name__ = generator, name, name

    @property
    def cls(self) -> type:
        return self.generator.cls if isinstance(self.generator, Opaque) else type(self.generator)

    @property
    def _base(self) -> type:
        return next(base for base in GENERATORS if issubclass(self.cls, base))

    @property
    def _is_subclass_own(self) -> bool:
        return getattr(self.cls, self.name) is not getattr(self._base, self.name, None)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if function := reparameterized(self.cls, self.name, args, kwargs):
            return calls.invoke(function, self.generator, *args, **kwargs)
        return self.as_it_is(*args, **kwargs)

    def as_it_is(self, *args: Any, **kwargs: Any) -> Any:
        """Stage the method as one `draw` op, without reparameterisation. A gradient through it is refused."""
        args = tuple(operands.as_operand(arg) if isinstance(arg, StagedRange) else arg for arg in args)
        return operands.call_by_case(self._call, *args, **kwargs)

    def _call(self, *args: Any, **kwargs: Any) -> Any:
        if self.name in ("seed", "set_state", "setstate"):
            if _are_fixed(args, kwargs):
                self._on_scratch(args, kwargs)  # for its error
            self._stage(args, kwargs, [])
            return None
        type_, sizes_given = self._describe(args, kwargs)
        (value,) = self._stage(args, kwargs, [type_])
        return self._sized(as_numpy(value), sizes_given)

    def positions(self, count: Any, k: Any) -> list[Any]:
        """Stage the draw of the positions that `random.sample` picks."""
        count, k = operator.index(count), operator.index(k)
        if count > _LARGEST_POPULATION:
            raise UnsupportedError(
                f"`sample` draws from {count} items, and a program would have to list them.",
                "use NumPy's `choice` with `replace=False`.",
            )
        if not 0 <= k <= count:
            raise ValueError("Sample larger than population or is negative")
        if k == 0:
            return new([])  # type: ignore[no-any-return]
        (value,) = self._stage((range(count), k), {}, [Descriptor(Kind.ARRAY, INT, (k,))])
        return new([position.item() for position in handle(value)])  # type: ignore[no-any-return]

    def _stage(self, args: Sequence[Any], kwargs: Mapping[str, Any], types: Sequence[Descriptor]) -> list[Value]:
        trace, generator, plain = current(), self.generator, _as_plain_data(args, kwargs)
        if plain is None or self._is_subclass_own:  # nothing is known of what such a call raises
            called = (generator, self.name, *args)
            return call_observer(_call_method, called, kwargs, types, lambda result: [result] * len(types))
        env, (template, given) = environment_of(trace), plain
        source = generator.value if isinstance(generator, Opaque) else env.inputs.opaque(env.root(generator))
        results = tuple((t.kind, t.dtype, tuple(n if isinstance(n, int) else None for n in t.shape)) for t in types)
        return trace.stage(draw, [source, *given], {"method": self.name, "template": template, "results": results})

    @staticmethod
    def _sized(drawn: Traced, given: Sequence[Any]) -> Any:
        """Give a draw the symbolic sizes of its arguments, so that it fuses with the array that it was drawn for."""
        if all(size is None for size in given):
            return drawn
        return drawn.reshape(
            [dim if size is None else size for size, dim in zip(given, drawn.shape, strict=True)]
        ).copy()

    def _describe(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Descriptor, list[Any]]:
        """Draw twice from a scratch generator, with different numbers for what is unknown, and compare."""
        probes, (first, second) = self._probe(args, kwargs)
        numeric = type(first) in WEAK_DTYPES or getattr(first, "dtype", np.dtype(object)).kind in "biufc"
        if not numeric or "out" in kwargs:
            raise UnsupportedError(
                f"`{self.name}` is not a draw of numbers here.",
                "draw indices with `permutation` or `integers`, and index with them.",
            )
        type_, given = describe(first).but(), []
        if len(probes) == 1:  # nothing was varied, so any size may depend on what is unknown
            return type_.but(shape=(sizes.RAGGED,) * type_.ndim), []
        for m, n in zip(np.shape(first), np.shape(second), strict=True):
            numbers = (
                x
                for x, a, b in zip(_flattened(args, kwargs)[0], *probes, strict=True)
                if isinstance(x, Traced) and not x.ndim and (a, b) == (m, n)
            )
            given.append(None if m == n else next(numbers, None))
        shape = tuple(m if m == n else sizes.RAGGED for m, n in zip(np.shape(first), np.shape(second), strict=True))
        return type_.but(shape=shape), given

    def _probe(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[list[Any]], tuple[Any, Any]]:
        """The first sample arguments that the method accepts, with what it draws from the first and the last set."""
        leaves, structure = _flattened(args, kwargs)
        known = [constant_if_known(leaf) for leaf in leaves]
        for probes in sample_arguments(known):
            try:
                drawn = [self._on_scratch(*structure.unflatten(probe)) for probe in probes]
                return probes, (drawn[0], drawn[-1])
            except (ValueError, TypeError, IndexError):
                if not any(isinstance(leaf, Traced) for leaf in known):
                    raise
        # The samples may be at fault, so only the real draw can tell: it raises its own error, or else is refused.
        self._stage(args, kwargs, [])
        cause = f"The type of what `{self.name}` draws could not be found: it accepted no sample arguments."
        current().raise_when_reached(UnsupportedError(cause, "give its arguments fixed sizes."))
        raise ValueError(cause)  # ends the path, and is never reached when the program runs

    def _on_scratch(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        with tracing(None):
            return getattr(self._scratch(), self.name)(*args, **kwargs)

    def _scratch(self) -> Any:
        """A new generator that has this method. It is of a subclass only if the method is the subclass's own."""
        cls: Any = self.cls if self._is_subclass_own else self._base
        try:
            return cls(np.random.PCG64(0) if self._base is np.random.Generator else 0)
        except Exception:
            cause = f"`{self.name}` belongs to {cls.__name__}, which cannot be made from a seed alone."
            raise UnsupportedError(cause, HostCallCure("use `ts.host_call`.")) from None


@loads_attributes(Opaque, *GENERATORS)
def _generator_method(generator: Any, name: str) -> Draw:
    method = Draw(generator, name)
    if not hasattr(method.cls, name):
        shown = f"{method.cls.__module__}.{method.cls.__name__}" if method.cls in GENERATORS else method.cls.__name__
        raise AttributeError(f"{shown.removeprefix('random.')!r} object has no attribute {name!r}")
    if not inspect.isroutine(getattr(method.cls, name)):
        raise UnsupportedError(
            f"`.{name}` of a {method.cls.__name__} cannot be converted.", HostCallCure("use `ts.host_call`.")
        )
    return method


def _flattened(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], Any]:
    return optree.tree_flatten((list(args), dict(kwargs)))  # type: ignore[arg-type]


def _as_plain_data(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Template, list[Any]] | None:
    """The template and operands of a draw's arguments. None if they hold objects, which takes a host call."""
    found: list[Any] = []
    try:
        return template_of((tuple(args), tuple(kwargs.items())), found, "a draw"), found
    except UnsupportedError:
        return None


def _are_fixed(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    plain = _as_plain_data(args, kwargs)
    return plain is not None and not plain[1]


def _call_method(generator: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(generator, name)(*args, **kwargs)


def _new_generator(cls: type, /, *args: Any, **kwargs: Any) -> Opaque:
    if _are_fixed(args, kwargs):
        MAKERS[cls.__name__](*args, **kwargs)  # for its error
    if (plain := _as_plain_data(args, kwargs)) is None:
        (value,) = call_observer(MAKERS[cls.__name__], args, kwargs, [OBJECT], lambda made: [made])
    else:
        (value,) = current().stage(new_generator, plain[1], {"maker": cls.__name__, "template": plain[0]})
    return Opaque(value, cls)


def random_call(fn: Any) -> Any:
    """What to call instead of `fn`, if it draws numbers, seeds a generator or makes one; else None."""
    if isinstance(fn, Draw):
        return fn
    owner = STREAMS["numpy"] if fn is np.random.seed else getattr(fn, "__self__", None)
    if isinstance(owner, GENERATORS):
        current_environment().root(owner)
        return Draw(owner, fn.__name__)
    made = next((cls for cls in GENERATORS if fn is MAKERS[cls.__name__]), None)
    return made and functools.partial(operands.call_by_case, _new_generator, made)
