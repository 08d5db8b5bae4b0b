"""Freezes a function or a Layer: captures it afresh for each signature and mode, and keeps what it reads."""

from __future__ import annotations

import contextlib
import inspect
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from types import MethodType
from typing import Any

from tostatic_runtime.archive.loaded import LoadedModel
from tostatic_runtime.archive.model import MAIN, Method, Model, Variant, argument_names
from tostatic_runtime.eager import Parameter
from tostatic_runtime.eager.mode import grad_mode
from tostatic_runtime.errors import ConversionError
from tostatic_runtime.ir import Kind, Tracking
from tostatic_runtime.ops.effects import certain_failure, error_text

from ..capture.boundary.guards import Miss
from ..capture.boundary.hints import Hints
from ..capture.capture import Call, capture
from ..capture.entry import Capture
from ..nn import Layer
from ..static_function import StaticFunction, _BoundMethod, _innermost
from .signatures import Signature, StandIns, captured_signature, declared_signature
from .variants import Flattener, State


def freeze(obj: Any, input_spec: Any = None) -> Model:
    """`obj` as plain data. Its state holds the live arrays, not copies.

    input_spec: a list for the function, or a dict of lists by method name. By default, what has been captured so far.
    """
    if isinstance(obj, LoadedModel) and input_spec is None:
        return obj._snapshot()
    specs = input_spec if isinstance(input_spec, Mapping) else {} if input_spec is None else {MAIN: input_spec}
    functions = _methods_of(obj, specs)
    layer = obj if isinstance(obj, Layer) else getattr(_callee(obj), "__self__", None)
    layer = layer if isinstance(layer, Layer) else None
    state = State(list(layer.state_dict().items()) if layer is not None else [])
    signatures = {
        name: [declared_signature(specs[name])] if name in specs else _known_signatures(fn)
        for name, fn in functions.items()
    }
    _report_unknown([name for name in functions if not signatures[name]], some_known=any(signatures.values()))
    with grad_mode(True):
        methods = {
            name: _Freezer(obj if name == MAIN and _wraps_forward(obj) else _callee(fn), layer, state).method(
                signatures[name]
            )
            for name, fn in functions.items()
            if signatures[name]
        }
    for name in specs:
        if node := certain_failure(methods[name].variants[0].program):
            error = f"{error_text(node)} ({node.source})"
            raise ValueError(f"input_spec does not fit: on such arguments, every call raises {error}")
    name = getattr(_innermost(_callee(obj)), "__name__", type(obj).__name__)
    return Model(name, methods, state.entries, state.tensor_names, training=layer is not None and layer.training)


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


def _known_signatures(fn: Any) -> list[Signature]:
    """Those captured so far, the latest first, or else the one that its own `input_spec` declares."""
    is_bound = isinstance(fn, _BoundMethod)
    static = fn.func if is_bound else fn
    if not isinstance(static, StaticFunction):
        return []
    declared = static._options.input_spec
    captured = [captured_signature(found.arguments, is_bound) for found, _ in reversed(static._captures)]
    captured = [each for signature in captured for each in signature.generalised()]
    return captured or ([] if declared is None else [declared_signature(declared)])


def _report_unknown(names: Sequence[str], some_known: bool) -> None:
    cure = "convert it with ts.to_static and call it once, or pass input_spec"
    if not some_known:
        raise ValueError(f"the arguments of the function to save are not known: {cure}")
    for name in names:
        warnings.warn(f"`{name}` is left out, since its arguments are not known: {cure}", stacklevel=4)


def _serves(found: Capture, given: StandIns) -> bool:
    """Whether its guards hold for these arguments and for the outer state as it is now."""
    return type(found.fetch(given.args, given.kwargs)) is not Miss


def _behaviour(variant: Variant) -> Any:
    return str(variant.program), variant.result, variant.stores, [each.state for each in variant.inputs]


class _Freezer:
    def __init__(self, fn: Any, layer: Layer | None, state: State) -> None:
        self.fn, self.layer, self.state = fn, layer, state
        parameters = inspect.signature(_innermost(fn)).parameters.values()
        self.parameters = [p.name for p in parameters if p.kind < p.VAR_POSITIONAL]

    def method(self, signatures: Sequence[Signature]) -> Method:
        done: list[Capture] = []
        variants: list[Variant] = []
        for signature in signatures:
            # Stand-ins have one size, so only for fixed sizes do they show that a signature is served already.
            if not (signature.is_fixed and any(_serves(found, signature.stand_ins()) for found in done)):
                found, current = self._for_each_tracking(signature)
                done.append(found)
                variants += self._with_other_mode(signature, found, current)
        return Method(self.parameters, sorted(variants, key=lambda variant: bool(certain_failure(variant.program))))

    def _with_other_mode(self, signature: Signature, found: Capture, current: list[Variant]) -> list[Variant]:
        """The mode that the Layer is in must be saved. The other is too, if it can be."""
        if self.layer is None:
            return current
        training = self.layer.training
        other: list[Variant] = []
        with _switched_mode(self.layer), contextlib.suppress(ConversionError):
            if _serves(found, signature.stand_ins()):
                return current
            _, other = self._for_each_tracking(signature)
        return [replace(v, training=training) for v in current] + [replace(v, training=not training) for v in other]

    def _for_each_tracking(self, signature: Signature) -> tuple[Capture, list[Variant]]:
        """A capture leaves out `no_grad` where nothing needs a gradient, so differentiating more takes a second."""
        found, given = self._freeze(signature, differentiable=False)
        values = [self.state.entries[each.state].value for each in given.inputs if each.state is not None]
        frozen = [x for x in values if isinstance(x, Parameter) and x.stop_gradient and x.dtype.kind == "f"]
        floats = [leaf for leaf in signature.leaves if leaf.spec.dtype.kind == "f" and leaf.kind is not Kind.WEAK]
        if frozen or any(leaf.tracking < Tracking.GRADIENT for leaf in floats):
            with _trainable(frozen), contextlib.suppress(ConversionError):
                _, trainable = self._freeze(signature, differentiable=True)
                return found, [trainable] if _behaviour(trainable) == _behaviour(given) else [given, trainable]
        return found, [given]

    def _freeze(self, signature: Signature, differentiable: bool) -> tuple[Capture, Variant]:
        given = signature.stand_ins(differentiable=differentiable)
        found = self._capture(given)
        variant = Flattener(found, given, self._labels(given)).variant(self.state)
        if not variant.stores and not _serves(found, signature.stand_ins(differentiable=differentiable, merged=True)):
            variant = replace(variant, distinct=True)
        strided = signature.stand_ins(differentiable=differentiable, strided=True)
        if not _serves(found, strided):  # it reshapes something
            try:
                self._capture(strided)
            except ConversionError:  # and a write could tell a view from a copy
                return found, replace(variant, c_order=True)
        return found, variant

    def _labels(self, given: StandIns) -> list[str]:
        return argument_names(self.parameters, len(given.args))

    def _capture(self, given: StandIns) -> Capture:
        call = Call(self.fn, given.args, given.kwargs, self._labels(given), given.specs, is_for_saving=True)
        return capture(call, Hints(), "numpy")[0]


@contextlib.contextmanager
def _switched_mode(layer: Layer) -> Iterator[None]:
    before = [(each, each.training) for each in [layer, *layer.sublayers()]]
    try:
        layer.eval() if layer.training else layer.train()
        yield
    finally:
        for each, training in before:
            each.training = training


@contextlib.contextmanager
def _trainable(frozen: Sequence[Parameter]) -> Iterator[None]:
    try:
        for parameter in frozen:
            parameter.stop_gradient = False
        yield
    finally:
        for parameter in frozen:
            parameter.stop_gradient = True
