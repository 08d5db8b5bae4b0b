"""Loads and stores of the attributes of a traced array or Tensor."""

from __future__ import annotations

import functools
import operator
from typing import Any, NoReturn

from tostatic_runtime.eager import Tensor, refusals
from tostatic_runtime.errors import HostCallCure, UnsupportedError
from tostatic_runtime.ir import Tracking

from ..boundary.environment import current_environment
from ..prelude import basics
from ..semantics import calls
from ..semantics.array_types import by_class, by_tracking
from ..semantics.replacements import loads_attributes, replaces, stores_attributes
from ..semantics.variables import if_set, load_slot, tensor_slot
from ..state.arrays import Traced, eager_type, may_overlap, plain_type
from . import methods


def _lacks(cls: type, name: str) -> NoReturn:
    raise refusals.no_attribute(cls, name)


@loads_attributes(Traced)
def _array_attribute(array: Traced, name: str) -> Any:
    cls = eager_type(array)
    if not hasattr(cls, name):
        if issubclass(cls, Tensor) and array.buffer.path and not array.steps:
            return if_set(load_slot(tensor_slot(array, name)), lambda: getattr(Tensor, name))
        _lacks(cls, name)
    if name == "__class__":
        return by_class(array, lambda cls: cls)
    if not hasattr(plain := plain_type(array), name):
        by_tracking(array, Tracking.TENSOR, lambda: None, lambda: _lacks(plain, name))
    if name in methods.ATTRIBUTES:
        return methods.ATTRIBUTES[name](array)
    if name == "__setitem__":
        return functools.partial(operator.setitem, array)
    if name == "flush" and array.is_memmap:
        return functools.partial(_flush, array)
    if name in ("tolist", "bit_length"):
        return functools.partial(basics.to_list if name == "tolist" else basics.bit_length, array)
    if not hasattr(Traced, name):
        raise UnsupportedError(
            f"`.{name}` of a {cls.__name__} cannot be converted.", HostCallCure("use it inside `ts.host_call`.")
        )
    return getattr(array, name)


def _flush(memmap: Traced) -> None:
    """`memmap.flush()`. It is deferred until after the run, when the file has all of the call's writes."""
    inputs = current_environment().inputs
    if memmap.buffer.path and not inputs.is_for_saving:
        inputs.flushed.add(memmap.buffer.path)


@stores_attributes(Traced)
def _store_on_array(array: Traced, name: str, value: Any) -> None:
    if name == "flat" and may_overlap(array, value):
        calls.invoke(basics.set_flat_in_turn, array, value)
    elif name in ("flat", "real", "imag"):
        setattr(array, name, value)
    elif issubclass(eager_type(array), Tensor):
        methods.set_attribute(array, name, value)
    else:
        raise UnsupportedError(
            f"An array's `.{name}` cannot be set in a converted function.", "use `reshape` or `astype`."
        )


replaces(_flush)(_flush)
