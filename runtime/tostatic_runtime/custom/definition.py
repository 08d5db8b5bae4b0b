"""Custom ops as users define them: a kernel, its slots by name, and the custom ops that are its derivatives."""

from __future__ import annotations

import functools
import inspect
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import Any, overload

from . import calls

Kernel = Callable[..., Any]


class CustomOp:
    """An opaque kernel on plain arrays, as an op. Its keyword-only parameters are attributes; the rest are slots."""

    def __init__(
        self,
        kernel: Kernel,
        name: str | None,
        outputs: str | Sequence[str],
        inplace: Mapping[str, str] | None,
        infer: Kernel | None = None,
        spmd: Kernel | None = None,
    ) -> None:
        if not callable(kernel):
            raise TypeError(f"a custom op is made from a function, not {type(kernel).__name__}")
        if not (spmd is None or callable(spmd)):
            raise TypeError(f"spmd= takes a function that gives placements, not a {type(spmd).__name__}")
        functools.update_wrapper(self, kernel, ("__name__", "__qualname__", "__doc__"), ())
        self.kernel, self.infer, self.spmd = kernel, infer, spmd
        self.name = calls.OpName(name or getattr(kernel, "__name__", type(kernel).__name__))
        self.signature = inspect.signature(kernel)
        parameters = self.signature.parameters.values()
        for parameter in parameters:
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                raise TypeError(f"`{self.name}` cannot take `{parameter}`: give each slot a name; one may hold a list")
        self.inputs = tuple(p.name for p in parameters if p.kind is not p.KEYWORD_ONLY)
        self.attributes = tuple(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)
        self.outputs = _names(outputs)
        self.inplace = dict(inplace or {})
        self._check_names("input", "inplace", list(self.inplace), self.inputs)
        self._check_names("output", "inplace", list(self.inplace.values()), self.outputs)
        self._check_names("output", "outputs", self.outputs, self.outputs)
        self.wrt: tuple[str, ...] = ()  # for a gradient: the inputs of its parent that its outputs belong to
        self.inherited = self.attributes  # the attributes that it hands on to its gradient
        self.gradient: CustomOp | None = None
        self.tangent: CustomOp | None = None

    def _check_names(self, role: str, option: str, given: Sequence[str], known: Sequence[str]) -> None:
        for name in given:
            if name not in known:
                raise TypeError(f"{option}= names `{name}`, which is no {role} of `{self.name}`: it has {_list(known)}")
            if given.count(name) > 1:
                raise TypeError(f"{option}= of `{self.name}` names `{name}` twice")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            bound = self.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"`{self.name}{self.signature}`: {error}") from None
        bound.apply_defaults()
        attributes = {name: bound.arguments[name] for name in self.attributes}
        results = calls.call_in_place(self, [bound.arguments[name] for name in self.inputs], attributes)
        return results[0] if len(results) == 1 else tuple(results)

    @overload
    def backward(self, kernel: Kernel, /) -> CustomOp: ...
    @overload
    def backward(self, /, **options: Any) -> Callable[[Kernel], CustomOp]: ...
    def backward(self, kernel: Kernel | None = None, /, **options: Any) -> Any:
        """Decorate the kernel of this op's gradient, which is a custom op in its turn.

        Its parameters pick, by name, from this op's inputs, outputs, `<output>_grad` and attributes. It returns one
        gradient for each input in `wrt=` (by default all), which are called `<input>_grad` unless `outputs=` renames
        them. `name=`, `inplace=` and `spmd=` are as for `custom_op`.
        """
        return self._define_gradient(kernel, **options) if kernel else functools.partial(self.backward, **options)

    def _define_gradient(
        self,
        kernel: Kernel,
        *,
        wrt: str | Sequence[str] | None = None,
        name: str | None = None,
        outputs: str | Sequence[str] | None = None,
        inplace: Mapping[str, str] | None = None,
        spmd: Kernel | None = None,
    ) -> CustomOp:
        wrt = self.inputs if wrt is None else _names(wrt)
        self._check_names("input", "wrt", wrt, self.inputs)
        outputs = [f"{slot}_grad" for slot in wrt] if outputs is None else outputs
        gradient = CustomOp(kernel, name, outputs, inplace, spmd=spmd)
        if len(gradient.outputs) != len(wrt):
            raise TypeError(f"`{gradient.name}` must have one output for each of {_list(wrt)}")
        gradient.wrt = wrt
        self.gradient = self._derived(gradient, self.offered)
        return gradient

    def jvp(self, kernel: Kernel, /) -> CustomOp:
        """Decorate the kernel of this op's rule for forward mode, which is a custom op in its turn.

        Its parameters pick, by name, from this op's inputs, outputs, `<input>_tangent` and attributes. It returns the
        tangent of each output.
        """
        tangent = CustomOp(kernel, None, [f"{slot}_tangent" for slot in self.outputs], None)
        self.tangent = self._derived(tangent, self.offered_forwards)
        return tangent

    def _derived(self, rule: CustomOp, offered: Sequence[str]) -> CustomOp:
        for slot in rule.inputs:
            self._check_offered(rule, slot, offered)
        for attribute in rule.attributes:
            if attribute not in self.inherited:
                raise TypeError(
                    f"`{rule.name}` asks for the attribute `{attribute}`, but `{self.name}` has {_list(self.inherited)}"
                )
        rule.inherited = self.inherited
        return calls.register(rule)

    @property
    def offered(self) -> list[str]:
        """The slots that its gradient may ask for."""
        return [*self.inputs, *self.outputs, *(f"{slot}_grad" for slot in self.outputs)]

    @property
    def offered_forwards(self) -> list[str]:
        """The slots that its rule for forward mode may ask for."""
        return [*self.inputs, *self.outputs, *(f"{slot}_tangent" for slot in self.inputs)]

    def _check_offered(self, rule: CustomOp, slot: str, offered: Sequence[str]) -> None:
        if slot not in offered:
            hint = "; an attribute goes after a `*`" if slot in self.inherited else ""
            raise TypeError(
                f"`{rule.name}` asks for the slot `{slot}`, but `{self.name}` offers {_list(offered)}{hint}"
            )
        if offered.count(slot) > 1:
            raise TypeError(
                f"`{rule.name}` asks for the slot `{slot}`, which is ambiguous: `{self.name}` offers two of that "
                "name. Rename its outputs with outputs=."
            )

    def __repr__(self) -> str:
        return f"<custom op {self.name}{self.signature}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """Like a function, it is pickled by name and is its own copy."""
        return pkgutil.resolve_name, (f"{self.kernel.__module__}:{self.kernel.__qualname__}",)

    def __deepcopy__(self, memo: Any) -> CustomOp:
        return self


def _names(names: str | Sequence[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _list(names: Sequence[str]) -> str:
    return ", ".join(f"`{name}`" for name in dict.fromkeys(names)) or "none"


@overload
def custom_op(kernel: Kernel, /, **options: Any) -> CustomOp: ...
@overload
def custom_op(**options: Any) -> Callable[[Kernel], CustomOp]: ...
def custom_op(kernel: Kernel | None = None, /, **options: Any) -> Any:
    """Decorate a function of plain arrays to make it an op, for eager and converted code alike.

    infer=: takes the kernel's arguments with a descriptor (`.shape`, `.dtype`, `.but(...)`) for each array, and
        returns the results' descriptors. Needless where each output is in place, or the one output is like the one
        input.
    outputs=("out",): the names of the results. name=: by default the function's.
    inplace={input: output}: the inputs that the kernel writes to, and the results that they become.
    spmd=: for distributed tensors. Takes the kernel's arguments with a descriptor (`.shape`, `.placements`) for each
        array, and returns `(placements of each input, placements of each output)`. By default all are replicated.
    """
    return functools.partial(custom_op, **options) if kernel is None else _define(kernel, **options)


def _define(
    kernel: Kernel,
    *,
    infer: Kernel | None = None,
    name: str | None = None,
    outputs: str | Sequence[str] = ("out",),
    inplace: Mapping[str, str] | None = None,
    spmd: Kernel | None = None,
) -> CustomOp:
    op = CustomOp(kernel, name, outputs, inplace, infer, spmd)
    one_to_one = len(op.inputs) == len(op.outputs) == 1
    if infer is None and not one_to_one and len(op.inplace) < len(op.outputs):
        raise TypeError(f"`{op.name}` needs infer= to give the shape and dtype of {_list(op.outputs)}")
    return calls.register(op)
