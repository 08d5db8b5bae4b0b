"""`to_static`, and the callable that it returns: a cache of programs, each behind its guards."""

from __future__ import annotations

import copy
import functools
import importlib
import inspect
import numbers
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any, Concatenate, Generic, NamedTuple, ParamSpec, Protocol, Self, TypeVar, overload

from tostatic_runtime.backends import BACKENDS, compiler_for
from tostatic_runtime.eager import FunctionTransform
from tostatic_runtime.errors import ConversionError, LimitError, hide_library_frames, without_library_frames
from tostatic_runtime.ir import Program, active
from tostatic_runtime.locking import compiler_lock
from tostatic_runtime.signature import Miss

from .autoreload import register_with_autoreload
from .capture.boundary.hints import Hints
from .capture.static_callable import StaticCallable, StaticForward
from .spec import match_specs

if TYPE_CHECKING:
    from .capture.capture import CaptureRequest
    from .capture.entry import Capture
    from .nn import Layer

P = ParamSpec("P")
Rest = ParamSpec("Rest")
R = TypeVar("R")
Instance = TypeVar("Instance")
AnyLayer = TypeVar("AnyLayer", bound="Layer")

MOST_PROGRAMS = 64  # kept for one function; the oldest goes first
MOST_CAPTURES = 256


class _Switch:
    on = os.environ.get("TOSTATIC_DISABLE", "") in ("", "0")


class _Options(NamedTuple):
    input_spec: Sequence[Any] | None
    backend: str
    fallback: str
    gradient_memory: float | None


def enable_to_static(flag: bool) -> None:
    """With False, every converted function runs as it was written."""
    _Switch.on = bool(flag)


class StaticFunction(StaticCallable, Generic[P, R]):
    """A converted function. Each call runs the first program whose guards hold, or captures another."""

    _captures: tuple[tuple[Capture, str], ...] = ()  # each with the reason for it
    _switch: Any = _Switch
    __wrapped__: Callable[P, R]

    def __init__(self, fn: Callable[P, R], *options: Any) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._options = _Options(*options)
        self._gradient_memory = self._options.gradient_memory
        register_with_autoreload()
        if self._switch.on:  # now, so that the first call is quick; not sooner, so that `import tostatic` is
            importlib.import_module(".capture.capture", __package__)
            compiler_for(self._options.backend)
        self._entries: tuple[Callable[..., Any], ...] = ()
        self._hints = Hints(gradient_memory=self._options.gradient_memory)
        self._capture_count, self._runs_eagerly, self._is_method = 0, False, False

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        try:
            if self._switch.on and active.tracer is None:
                for entry in self._entries:
                    result = entry(args, kwargs)
                    if type(result) is not Miss:
                        return result  # type: ignore[no-any-return]
            return self._call_slowly(args, kwargs)  # type: ignore[no-any-return]
        except BaseException as error:
            hide_library_frames(error)
            raise

    def _call_slowly(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if active.tracer is not None:  # called by code that is traced without being converted
            from .capture.operators import call

            return call(self.__wrapped__)(*args, **kwargs)
        if not self._switch.on or self._runs_eagerly:
            return self.__wrapped__(*args, **kwargs)
        args, kwargs = self._positional(args, kwargs)
        tried: set[Callable[..., Any]] = set()
        missed = None
        while True:
            for entry in [entry for entry in self._entries if entry not in tried]:
                if type(result := entry(args, kwargs)) is not Miss:
                    return result
                tried.add(entry)
                missed = result
            with compiler_lock:
                if tried.issuperset(self._entries) and not self._add_capture(args, kwargs, missed):
                    break
        return self.__wrapped__(*args, **kwargs)

    def _positional(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Specs go by position, so arguments that have one must be passed so."""
        if self._options.input_spec is None or not kwargs:
            return args, kwargs
        bound = inspect.signature(_innermost(self.__wrapped__)).bind(*args, **kwargs)
        return bound.args, bound.kwargs

    def _describe_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> CaptureRequest:
        from .capture.capture import CaptureRequest

        labels = self._labels(args)
        specs = match_specs(self._options.input_spec or (), args[self._is_method :], labels[self._is_method :])
        return CaptureRequest(self.__wrapped__, args, kwargs, labels, specs)

    def _labels(self, args: tuple[Any, ...]) -> list[str]:
        return argument_labels(self.__wrapped__, len(args))

    def _add_capture(self, args: tuple[Any, ...], kwargs: dict[str, Any], missed: Miss | None) -> bool:
        """False if the function is to run eagerly instead."""
        from .capture.capture import capture

        reason = f"it is no longer true that {missed.guard}" if missed else "it is the first call"
        try:
            if self._capture_count >= MOST_CAPTURES:
                cure = "pass what changes as an array, or declare run-time sizes with `input_spec`."
                raise LimitError(f"This function was captured {MOST_CAPTURES} times. This time, {reason}.", cure)
            found, self._hints = capture(self._describe_call(args, kwargs), self._hints, self._options.backend)
        except ConversionError as error:
            if self._options.fallback == "error":
                raise
            self._runs_eagerly = True
            warnings.warn(
                f"{getattr(self, '__name__', 'A function')} runs eagerly. {error}", RuntimeWarning, stacklevel=4
            )
            return False
        entry = self._entry(found)
        self._capture_count += 1
        self._captures = (*self._captures[1 - MOST_PROGRAMS :], (found, reason))
        self._entries = (*self._entries[1 - MOST_PROGRAMS :], entry)
        return True

    def _entry(self, found: Capture) -> Callable[..., Any]:
        return found.entry()

    @property
    def programs(self) -> list[Program]:
        """One for each capture. `str()` prints its IR, as it runs while its gradients are within their budget."""
        from tostatic_runtime.passes.optimism import without_checkpoints

        return [without_checkpoints(found.compiled.program) for found, _ in self._captures]

    @property
    def code(self) -> str:
        """The converted source."""
        from .convert import NoSource, convert
        from .convert.listing import to_source

        fn = _innermost(self.__wrapped__)
        fn = getattr(fn, "__func__", fn)
        try:
            return to_source(convert(fn if isinstance(fn, FunctionType) else type(fn).__call__).tree)  # type: ignore[arg-type]
        except NoSource as reason:
            return f"# Traced as it is: {reason}.\n"

    @without_library_frames
    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        """Why each program was captured, its guards, and how it runs. Arguments are captured first, but not run."""
        from .explain import explain

        if args or kwargs:
            args, kwargs = self._positional(args, kwargs)
            with compiler_lock:
                misses = [found.miss(args, kwargs) for found, _ in self._captures]
                if all(misses):
                    self._add_capture(args, kwargs, misses[-1] if misses else None)
        return explain(getattr(self, "__name__", "function"), self._captures)

    def __set_name__(self, owner: type, name: str) -> None:
        self._is_method = True

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> StaticFunction[..., R]: ...  # or a classmethod

    @overload
    def __get__(
        self: StaticFunction[Concatenate[Instance, Rest], R], instance: Instance, owner: type | None = None
    ) -> StaticFunction[Rest, R]: ...

    @overload
    def __get__(self, instance: object, owner: type | None = None) -> StaticFunction[..., R]: ...  # or a staticmethod

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else _BoundMethod(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """By name where its name leads to it, as a function is; else as the function that it wraps."""
        return own_name(self) or (StaticFunction, (self.__wrapped__, *self._options))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A function is its own copy, but a bound method belongs to the copy of its instance."""
        fn = copy.deepcopy(self.__wrapped__, memo)
        return self if fn is self.__wrapped__ else type(self)(fn, *self._options)

    def __repr__(self) -> str:
        return f"<to_static of {getattr(self, '__qualname__', self.__wrapped__)}>"


class _LayerForward(StaticFunction[..., Any], StaticForward):
    """A Layer's converted `forward`. It follows the class, whose own may be replaced later."""

    def __init__(self, layer: Layer, *options: Any) -> None:
        self.layer = layer
        super().__init__(self.__wrapped__, *options)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        cls = type(self.layer)
        found = next(vars(base)["forward"] for base in cls.__mro__ if "forward" in vars(base))
        if isinstance(found, StaticFunction):
            return MethodType(found.__wrapped__, self.layer)
        return found.__get__(self.layer, cls) if hasattr(type(found), "__get__") else found  # type: ignore[no-any-return]

    @__wrapped__.setter
    def __wrapped__(self, fn: Callable[..., Any]) -> None:
        """`update_wrapper` sets it to what it is."""

    def _entry(self, found: Capture) -> Callable[..., Any]:
        entry, layer, method = found.entry(), self.layer, type(self.layer).forward
        miss = Miss(f"{type(layer).__name__}.forward is the same function")

        def guarded(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            return entry(args, kwargs) if type(layer).forward == method else miss

        return guarded

    def for_layer(self, layer: Layer) -> _LayerForward:
        return _LayerForward(layer, *self._options)

    def __reduce__(self) -> tuple[Any, ...]:
        return _LayerForward, (self.layer, *self._options)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.for_layer(copy.deepcopy(self.layer, memo))


class _BoundMethod(functools.partial[Any]):
    """A converted method with its instance. All instances share the method's programs."""

    __doc__ = property(lambda self: self.func.__doc__)

    def __getattr__(self, name: str) -> Any:
        if name == "__wrapped__":
            return MethodType(self.func.__wrapped__, *self.args)  # type: ignore[attr-defined]
        if name.startswith("__") and name not in ("__name__", "__qualname__"):
            raise AttributeError(name)
        return getattr(self.func, name)

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        return self.func.explain(*(self.args if args or kwargs else ()), *args, **kwargs)  # type: ignore[attr-defined,no-any-return]


def own_name(wrapper: Any) -> str | None:
    """The qualified name of a decorated function, if that leads to this wrapper."""
    found: Any = sys.modules.get(wrapper.__module__)
    name: str = getattr(wrapper, "__qualname__", "")
    for part in name.split("."):
        found = getattr(found, part, None)
    return name if found is wrapper else None


def _innermost(fn: Any) -> Any:
    while isinstance(fn, FunctionTransform | StaticFunction):
        fn = fn.fn if isinstance(fn, FunctionTransform) else fn.__wrapped__
    return fn


def argument_labels(fn: Any, count: int) -> list[str]:
    """The names by which messages call the first positional arguments of a function."""
    code = getattr(inspect.unwrap(fn := _innermost(fn)), "__code__", None)
    names = code.co_varnames[isinstance(fn, MethodType) : code.co_argcount] if code else ()
    return [*names, *(f"args[{k}]" for k in range(len(names), count))][:count]


class _Decorator(Protocol):
    @overload
    def __call__(self, fn: AnyLayer, /) -> AnyLayer: ...  # type: ignore[overload-overlap]

    @overload
    def __call__(self, fn: Callable[P, R], /) -> StaticFunction[P, R]: ...


@overload
def to_static(  # type: ignore[overload-overlap]
    fn: AnyLayer,
    *,
    input_spec: Sequence[Any] | None = None,
    backend: str = "native",
    fallback: str = "error",
    gradient_memory: float | None = None,
) -> AnyLayer: ...


@overload
def to_static(
    fn: Callable[P, R],
    *,
    input_spec: Sequence[Any] | None = None,
    backend: str = "native",
    fallback: str = "error",
    gradient_memory: float | None = None,
) -> StaticFunction[P, R]: ...


@overload
def to_static(
    fn: None = None,
    *,
    input_spec: Sequence[Any] | None = None,
    backend: str = "native",
    fallback: str = "error",
    gradient_memory: float | None = None,
) -> _Decorator: ...


def to_static(
    fn: Any = None,
    *,
    input_spec: Sequence[Any] | None = None,
    backend: str = "native",
    fallback: str = "error",
    gradient_memory: float | None = None,
) -> Any:
    """Convert a function, lambda, method or Layer into one static program.

    input_spec: an `InputSpec`, a container of them, or None for each positional argument.
    backend: "native", or "numpy" for the reference interpreter.
    fallback: "error" refuses what cannot be converted; "eager" warns once and runs it as it was written.
    gradient_memory: the bytes that a gradient may keep of its loops; past them it recomputes. By default, a share of
        what the process may use.
    """
    _check_budget(gradient_memory)
    if backend not in BACKENDS or fallback not in ("error", "eager"):
        raise ValueError(
            f"backend is one of {BACKENDS} and fallback 'error' or 'eager', not {backend!r} and {fallback!r}"
        )
    if input_spec is not None and not isinstance(input_spec, list | tuple):
        raise TypeError(f"input_spec is a list with an entry for each argument, not a {type(input_spec).__name__}")
    options = _Options(input_spec, backend, fallback, gradient_memory)
    convert = functools.partial(to_static, **options._asdict())
    if fn is None:
        return convert
    if isinstance(fn, staticmethod | classmethod):
        return type(fn)(convert(fn.__func__))
    if inspect.isclass(fn):
        raise TypeError(f"to_static takes no class: decorate a method of {fn.__name__}, or pass an instance")
    if not callable(fn):
        raise TypeError(f"to_static takes a function, a method or a Layer, not {fn!r}")
    layers = sys.modules.get("tostatic.nn")
    if layers and isinstance(fn, layers.Layer):
        if type(fn).forward is layers.Layer.forward and "forward" not in vars(fn):
            raise TypeError(f"to_static converts a Layer's `forward`, which {type(fn).__name__} does not define")
        own = vars(fn).get("forward")
        is_inherited = own is None or (isinstance(own, _LayerForward) and own.layer is fn)
        fn.forward = _LayerForward(fn, *options) if is_inherited else convert(own)
        return fn
    return StaticFunction(fn.__wrapped__ if isinstance(fn, StaticFunction) else fn, *options)


def _check_budget(budget: Any) -> None:
    if budget is not None and (isinstance(budget, bool) or not isinstance(budget, numbers.Real)):
        raise TypeError(f"gradient_memory is a number of bytes, such as 2**30, not {budget!r}")
    if budget is not None and not float(budget) >= 0:
        raise ValueError(f"gradient_memory is a number of bytes, and cannot be {budget}")


@overload
def not_to_static(fn: Callable[P, R]) -> Callable[P, R]: ...


@overload
def not_to_static(fn: None = None) -> Callable[[Callable[P, R]], Callable[P, R]]: ...


def not_to_static(fn: Any = None) -> Any:
    """Mark a function to be traced as it is, without being rewritten. It cannot branch on run-time values."""
    if fn is None:
        return not_to_static
    fn.__not_to_static__ = True
    return fn
