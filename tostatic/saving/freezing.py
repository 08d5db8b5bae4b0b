"""Freezes a function or a Layer: captures each method afresh in each mode, and keeps what it reads."""

from __future__ import annotations

import contextlib
import inspect
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from types import MethodType
from typing import Any

from tostatic_runtime.archive.loaded import LoadedModel
from tostatic_runtime.archive.model import EVAL, MAIN, MIXED, TRAIN, Model
from tostatic_runtime.eager.mode import grad_mode
from tostatic_runtime.errors import ConversionError
from tostatic_runtime.ops.primitives.effects import certain_failure, error_text

from ..capture.boundary.covering import NO_INTERRUPTS
from ..capture.boundary.hints import Hints
from ..capture.capture import CaptureRequest, capture
from ..capture.control.recursion import INLINED_RECURSION
from ..capture.semantics.variables import WriteBack
from ..nn import Layer
from ..static_function import StaticFunction, _BoundMethod, _innermost
from .portable import StateCollector
from .stand_ins import CallSpec, captured_arguments, declared_arguments
from .variants import MethodFreezer


def freeze(obj: Any, input_spec: Any = None, *, for_export: bool = False) -> Model:
    """`obj` as plain data. Its state holds the live arrays, not copies.

    input_spec: a list for the function, or a dict of lists by method name. By default, what has been captured so far.
    for_export: make a function only of a recursion that cannot be inlined, stage no handler just for Ctrl-C, and
        checkpoint no loop.
    """
    if isinstance(obj, LoadedModel) and input_spec is None:
        return obj._snapshot()
    specs = input_spec if isinstance(input_spec, Mapping) else {} if input_spec is None else {MAIN: input_spec}
    functions = _methods_of(obj, specs)
    layer = obj if isinstance(obj, Layer) else getattr(_callee(obj), "__self__", None)
    layer = layer if isinstance(layer, Layer) else None
    state = StateCollector(list(layer.state_dict().items()) if layer is not None else [])
    calls = {
        name: [declared_arguments(specs[name])] if name in specs else _known_calls(fn) for name, fn in functions.items()
    }
    _report_unknown([name for name in functions if not calls[name]], some_known=any(calls.values()))
    with grad_mode(True):
        freezers = {
            name: MethodFreezer(
                obj if name == MAIN and _wraps_forward(obj) else _callee(fn), calls[name], state, _hints(fn, for_export)
            )
            for name, fn in functions.items()
            if calls[name]
        }
        layers = [layer] if layer is not None else _outermost(freezers[MAIN].reached(Layer))
        training = any(each.training for each in layers)
        present = _add_other_modes(layers, list(freezers.values()))
    methods = {name: freezer.method(present) for name, freezer in freezers.items()}
    mode = present[0] if len(present) == 1 else TRAIN if training else EVAL
    for name in specs:
        if node := certain_failure(next(v for v in methods[name].variants if mode in v.modes).program):
            error = f"{error_text(node)} ({node.source})"
            raise ValueError(f"input_spec does not fit: on such arguments, every call raises {error}")
    name = getattr(_innermost(_callee(obj)), "__name__", type(obj).__name__)
    return Model(name, methods, state.entries, state.tensor_names, training, mode, *_outline(layer))


def _hints(fn: Any, for_export: bool) -> Hints:
    if for_export:
        return Hints(specialised={INLINED_RECURSION, NO_INTERRUPTS}, gradient_memory=math.inf)
    static = fn.func if isinstance(fn, _BoundMethod) else fn
    return Hints(gradient_memory=static._gradient_memory if isinstance(static, StaticFunction) else None)


def _outline(layer: Layer | None) -> tuple[Sequence[str], bool]:
    """The names of its sublayers, and whether it has a `train` or `eval` of its own."""
    if layer is None:
        return [], False
    if isinstance(layer, LoadedModel):
        return layer._model.sublayers, layer._model.overrides_modes
    return [name for name, _ in layer.named_sublayers()], any(_overrides(layer, mode) for mode in (TRAIN, EVAL))


def _overrides(layer: Layer, mode: str) -> bool:
    return getattr(type(layer), mode) not in (Layer.train, Layer.eval, LoadedModel.train, LoadedModel.eval)


def _sublayers(layer: Layer) -> list[Layer]:
    return [] if isinstance(layer, LoadedModel) else layer.sublayers()


def _outermost(layers: Sequence[Layer]) -> list[Layer]:
    inner = {id(sublayer) for layer in layers for sublayer in _sublayers(layer)}
    return [layer for layer in layers if id(layer) not in inner] or list(layers)


def _add_other_modes(layers: Sequence[Layer], freezers: Sequence[MethodFreezer]) -> tuple[str, ...]:
    """Capture in each mode that the layers are not in. Returns the names of the one that they are in."""
    every = [each for layer in layers for each in [layer, *_sublayers(layer)]]
    before, present = _modes(every), []
    for mode in (TRAIN, EVAL):
        if not all(_can_switch(layer, mode, every) for layer in layers):
            present += [mode] * ((mode == TRAIN) == any(layer.training for layer in layers))
            continue
        with _restored(every):
            for layer in layers:
                getattr(layer, mode)()
            if _modes(every) == before:
                present.append(mode)
                continue
            for freezer in freezers:
                freezer.add_mode(mode)
    return tuple(present) or (MIXED,)


def _can_switch(layer: Layer, mode: str, every: Sequence[Layer]) -> bool:
    """Whether its `train` or `eval` only sets attributes of layers, which can be undone, and merges no weights."""
    if not _overrides(layer, mode):
        return True
    try:
        signature = capture(CaptureRequest(getattr(layer, mode), (), {}, [], {}), Hints(), "numpy")[0].signature
    except ConversionError:
        return False
    holders = [store.target.detail for store in signature.stores if isinstance(store.write, WriteBack)]
    found = signature.find(holders, (), {})
    are_attributes = isinstance(found, list) and all(any(x is vars(each) for each in every) for x in found)
    return are_attributes and len(holders) == len(signature.stores)


def _modes(layers: Sequence[Layer]) -> list[Any]:
    return [layer._mode if isinstance(layer, LoadedModel) else layer.training for layer in layers]


@contextlib.contextmanager
def _restored(layers: Sequence[Layer]) -> Iterator[None]:
    before = [vars(layer).copy() for layer in layers]
    try:
        yield
    finally:
        for layer, attributes in zip(layers, before, strict=True):
            vars(layer).clear()
            vars(layer).update(attributes)


def _methods_of(obj: Any, specs: Mapping[str, Any]) -> dict[str, Any]:
    if not callable(obj) or inspect.isclass(obj):
        raise TypeError(f"a function, a method or a Layer can be saved, but not {obj!r:.80}")
    if not isinstance(obj, Layer):
        found = {MAIN: obj}
    else:
        converted = [name for name in dir(obj) if isinstance(inspect.getattr_static(obj, name), StaticFunction)]
        found = {name: getattr(obj, name, None) for name in [*specs, *converted] or [MAIN]}
    if unknown := [name for name in specs if not callable(found.get(name))]:
        raise TypeError(f"input_spec names `{unknown[0]}`, which is not a method of {type(obj).__name__}")
    return found


def _wraps_forward(obj: Any) -> bool:
    return isinstance(obj, Layer) and type(obj).__call__ is not Layer.__call__


def _callee(fn: Any) -> Any:
    """The function as it was written."""
    if isinstance(fn, _BoundMethod):
        return MethodType(_callee(fn.func), fn.args[0])
    return fn.__wrapped__ if isinstance(fn, StaticFunction) else fn


def _known_calls(fn: Any) -> list[CallSpec]:
    """The calls captured so far, the latest first, or else the one that its own `input_spec` declares."""
    is_bound = isinstance(fn, _BoundMethod)
    static = fn.func if is_bound else fn
    if not isinstance(static, StaticFunction):
        return []
    declared = static._options.input_spec
    captured = [captured_arguments(found, is_bound) for found, _ in reversed(static._captures)]
    captured = [each for arguments in captured for each in arguments.generalised()]
    return captured or ([] if declared is None else [declared_arguments(declared)])


def _report_unknown(names: Sequence[str], some_known: bool) -> None:
    cure = "convert it with ts.to_static and call it once, or pass input_spec"
    if not some_known:
        raise ValueError(f"the arguments of the function to save are not known: {cure}")
    for name in names:
        warnings.warn(f"`{name}` is left out, since its arguments are not known: {cure}", stacklevel=4)
