"""A loaded model, and how a call of it finds its program, runs it and unpacks the results."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from ..analysis.trackings import UncertainTrackings
from ..backends import BACKENDS
from ..devices import Device
from ..devices.programs import with_all_tensors_on
from ..eager import Parameter, Tensor
from ..eager.boxes import unboxed
from ..eager.state import load_state, move
from ..eager.tensor import check_one_device
from ..errors import UnsupportedError, without_library_frames
from ..execute import Compiled, run_program
from ..execute.exits import store_after_error
from ..ir import Program, Tracking, active
from ..ops.operands.queries import tracking_of
from ..ops.primitives.draws import STREAMS
from ..signals import HeldSignals
from ..signature import Signature
from ..signature.rendering import Renderer
from ..transforms.tracking_flags import add_flags
from .arguments import Binding, CallMismatch
from .exits import with_tracked_exits
from .model import EVAL, INHERITED, MAIN, TENSOR_ROLES, TRAIN, Model, Variant, argument_names
from .rebuilding import rebuild
from .showing import show_signature

NO_SUBLAYERS = (
    "a loaded model has no sublayers, and `train()` and `eval()` switch it as a whole. "
    "To keep a part in another mode, switch that part before you save, or save it on its own"
)


class LoadedMethod:
    """Runs the first of its programs that was saved for arguments like the given ones."""

    def __init__(self, owner: LoadedModel, name: str) -> None:
        self.__self__, self.__name__ = owner, name
        self._method = owner._model.methods[name]
        self._compiled: dict[tuple[int, tuple[Tracking, ...], Device | None], tuple[Compiled, Signature]] = {}
        self._finishers: dict[int, Callable[..., Any]] = {}

    @property
    def programs(self) -> list[Program]:
        """`str()` of each prints its IR."""
        return [variant.program for variant in self._method.variants]

    @without_library_frames
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        owner = self.__self__
        if active.tracer is not None:
            return owner._inline(self, args, kwargs)
        binding = self.bind(args, kwargs, owner._mode, lambda variant, named: Binding(variant, named, owner._state))
        variant = binding.variant
        device = check_one_device(f"`{self.__name__}`", binding.operands) if binding.uses_devices else None
        trackings = tuple(tracking_of(unboxed(x)) for x in binding.operands)
        compiled, signature = self._specialised(variant, trackings, device)
        if not (signature.stores or signature.exits or variant.written):
            return self._run(compiled, signature, binding)
        with HeldSignals():  # so that Ctrl-C cannot come between the run and its stores
            return self._run(compiled, signature, binding)

    def _run(self, compiled: Compiled, signature: Signature, binding: Binding) -> Any:
        try:
            outputs = run_program(compiled, binding.operands)
        except BaseException as error:
            store_after_error(signature, error, binding.inputs, binding.containers)
            raise
        if (key := id(binding.variant)) not in self._finishers:
            self._finishers[key] = signature.finisher(len(outputs), Renderer())
        return self._finishers[key](binding.inputs, binding.containers, outputs)

    def bind(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], mode: str, match: Callable[[Variant, Any], Binding]
    ) -> Binding:
        named = dict(zip(argument_names(self._method.parameters, len(args)), args, strict=True), **kwargs)
        if len(named) < len(args) + len(kwargs):
            raise TypeError(f"{self.__name__}() got an argument both by position and by name")
        if mode == INHERITED:
            raise ValueError(
                f"{self.__self__._model.name} has a `train` or `eval` of its own, which a parent layer's does not "
                "call, and was not saved for what that leaves: call `train()` or `eval()` of the loaded model too"
            )
        mismatches = []
        for variant in self._method.variants:
            if mode in variant.modes:
                try:
                    return match(variant, named)
                except CallMismatch as mismatch:
                    mismatches.append(mismatch.with_traceback(None))  # a traceback would hold this frame in a cycle
        unsaved = CallMismatch(ValueError, f"it was not saved for {mode}()")
        nearest = max(mismatches, key=lambda mismatch: mismatch.guards_reached, default=unsaved)
        cause = f"This call does not fit the saved program: {nearest.cause}."
        raise nearest.error(f"{cause}\nIt was saved as:\n{self._signatures()}")

    def _specialised(
        self, variant: Variant, trackings: tuple[Tracking, ...], device: Device | None
    ) -> tuple[Compiled, Signature]:
        """The program for inputs with these trackings, which decide those of the results, and Tensors on `device`."""
        key = id(variant), trackings, device
        if key not in self._compiled:
            program, written = variant.program.clone(), variant.signature.written
            if trackings != tuple(value.type.tracking for value in program.inputs):
                types = [v.type.but(tracking=tracking) for v, tracking in zip(program.inputs, trackings, strict=True)]
                program = rebuild(program, types)
            if device:
                program = with_all_tensors_on(program, device)
            signature = with_tracked_exits(variant.signature, program.body)
            flagged = add_flags(UncertainTrackings(program.body), written.values())
            self._compiled.setdefault(key, (Compiled(program, self.__self__._backend, written, flagged), signature))
        return self._compiled[key]

    @property
    def __signature__(self) -> inspect.Signature:
        kinds = inspect.Parameter
        named = [kinds(name, kinds.POSITIONAL_OR_KEYWORD, default=...) for name in self._method.parameters]
        return inspect.Signature([*named, kinds("_args", kinds.VAR_POSITIONAL), kinds("_kwargs", kinds.VAR_KEYWORD)])

    def _signatures(self) -> str:
        return "\n".join(dict.fromkeys(f"  {show_signature(self.__name__, v)}" for v in self._method.variants))

    def __repr__(self) -> str:
        return f"<loaded method\n{self._signatures()}>"


class LoadedModel:
    """A saved function or Layer. Call it as you did that; each saved method is an attribute."""

    def __init__(self, model: Model, backend: str) -> None:
        if backend not in BACKENDS:
            raise ValueError(f"backend is one of {BACKENDS}, not {backend!r}")
        self._model, self._backend, self._mode, self._training = model, backend, model.mode, model.training
        self._state = tuple(entry.value for entry in model.state)
        self._methods = {name: LoadedMethod(self, name) for name in model.methods}
        for name, method in self._methods.items():
            if name == MAIN or not hasattr(self, name):
                vars(self)[name] = method

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if MAIN not in self._methods:
            raise TypeError(f"`{MAIN}` was not saved: call one of {', '.join(self._methods)}")
        return getattr(self, MAIN)(*args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        self._check_assignable(name)
        super().__setattr__(name, value)

    def _check_assignable(self, name: str) -> None:
        """Refuse a new attribute, such as a weight or a setting of the original's: the programs would not see it."""
        if "_methods" not in vars(self) or name in vars(self) or name == "training":
            return
        if any(key.partition(".")[0] == name for key in self._model.state_dict):
            raise AttributeError(f"`{name}` of a loaded model cannot be replaced: use `set_state_dict`")
        if self._was_sublayer(name):
            raise AttributeError(f"`{name}` cannot be replaced: {NO_SUBLAYERS}")
        raise AttributeError(
            f"`{name}` cannot be set, since a loaded model's programs would not see it: "
            "set it before you save, or make it an argument"
        )

    def __getattr__(self, name: str) -> Any:
        why = f": {NO_SUBLAYERS}" if self._was_sublayer(name) else ""
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}{why}")

    def _was_sublayer(self, name: str) -> bool:
        saved = vars(self).get("_model")
        return bool(saved and name not in saved.methods and any(x.partition(".")[0] == name for x in saved.sublayers))

    def _inline(self, method: LoadedMethod, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        raise UnsupportedError("A converted function calls a model of `tostatic_runtime.load`.", "use `ts.load`.")

    def _snapshot(self) -> Model:
        return replace(self._model, training=self.training, mode=self._mode)

    @property
    def training(self) -> bool:
        return self._training

    @training.setter
    def training(self, training: bool) -> None:
        """Refused if the original has sublayers, which this would not switch. `Layer.__new__` sets it too early."""
        if "_model" in vars(self) and training != self._training:
            if self._model.sublayers:
                raise AttributeError(f"`training` cannot be set on its own: {NO_SUBLAYERS}")
            self._inherit_mode(training)

    def _inherit_mode(self, training: bool) -> None:
        self._mode = INHERITED if self._model.overrides_modes else TRAIN if training else EVAL
        self._training = training

    @property
    def programs(self) -> list[Program]:
        """The programs of all its methods."""
        return [program for method in self._methods.values() for program in method.programs]

    def named_parameters(self) -> list[tuple[str, Parameter]]:
        """One that is shared appears once, under its first name."""
        return [(entry.names[0], entry.value) for entry in self._model.state if entry.role == "parameter"]

    def parameters(self) -> list[Parameter]:
        return [parameter for _, parameter in self.named_parameters()]

    def state_dict(self) -> dict[str, Tensor]:
        """Its parameters and buffers by name: the Tensors themselves, not copies."""
        values = {
            name: entry.value for entry in self._model.state if entry.role in TENSOR_ROLES for name in entry.names
        }
        return {name: values[name] for name in self._model.state_dict}

    def set_state_dict(self, state: Mapping[str, Any]) -> None:
        load_state(self.state_dict(), state, self._model.name)

    def to(self, device: Any) -> Self:
        """Move its Tensors to `device`, as the same objects."""
        move(self._own_tensors(), device)
        return self

    def _own_tensors(self) -> list[Tensor]:
        return [value for value in self._state if isinstance(value, Tensor)]

    def train(self) -> Self:
        self._mode, self._training = TRAIN, True
        return self

    def eval(self) -> Self:
        self._mode, self._training = EVAL, False
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """The copy has a state of its own, and the same programs."""
        memo.update({id(stream): stream for stream in STREAMS.values()})
        return type(self)(replace(self._snapshot(), state=copy.deepcopy(self._model.state, memo)), self._backend)

    def __repr__(self) -> str:
        return "\n".join([f"<loaded {self._model.name}", *(m._signatures() for m in self._methods.values())]) + ">"
