"""The base of every layer, and the two containers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import numpy as np

from tostatic_runtime.eager import FunctionTransform, Parameter, Tensor, to_tensor
from tostatic_runtime.eager.state import load_state, move

from ..capture.static_callable import copy_layer


class Layer:
    """A function with state. Subclasses define `forward`.

    Its parameters and sublayers are the Parameters and Layers among its attributes, and in the lists, tuples and
    dicts among them. A layer counts under a transform too, as in `ts.checkpoint(layer)`.
    """

    training: bool
    _buffer_names: tuple[str, ...] = ()

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        if (args or kwargs) and cls.__init__ is object.__init__:
            raise TypeError(f"{cls.__name__}() takes no arguments: make the layer, then call it")
        layer = super().__new__(cls)
        layer.training = True  # here, so that a subclass need not call `super().__init__()`
        return layer

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} does not define forward")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    __copy__ = copy_layer

    def register_buffer(self, name: str, value: Any) -> None:
        """Make the attribute `name` a Tensor that is saved with the parameters, but not trained."""
        setattr(self, name, to_tensor(value))
        self._buffer_names = (*self._buffer_names, name)

    def _members(self) -> list[tuple[str, Any]]:
        return list(vars(self).items())

    def _walk(self, prefix: str = "", outer: tuple[Layer, ...] = ()) -> list[tuple[str, Any]]:
        """Every sublayer, parameter and buffer, under each of its names."""
        found, outer = [], (*outer, self)
        for attribute, member in self._members():
            for name, value in _expand(prefix + attribute, member):
                if isinstance(value, Layer):
                    if not any([value is layer for layer in outer]):  # a layer may refer back to its parent
                        found += [(name, value), *value._walk(name + ".", outer)]
                elif isinstance(value, Parameter) or (isinstance(value, Tensor) and attribute in self._buffer_names):
                    found.append((name, value))
        return found

    def named_parameters(self) -> list[tuple[str, Parameter]]:
        """One that is shared appears once, under its first name."""
        return _distinct([item for item in self._walk() if isinstance(item[1], Parameter)])

    def named_buffers(self) -> list[tuple[str, Tensor]]:
        return _distinct([item for item in self._walk() if not isinstance(item[1], (Layer, Parameter))])

    def named_sublayers(self) -> list[tuple[str, Layer]]:
        return _distinct([item for item in self._walk() if isinstance(item[1], Layer)])

    def parameters(self) -> list[Parameter]:
        return [parameter for _, parameter in self.named_parameters()]

    def buffers(self) -> list[Tensor]:
        return [buffer for _, buffer in self.named_buffers()]

    def sublayers(self) -> list[Layer]:
        return [layer for _, layer in self.named_sublayers()]

    def state_dict(self) -> dict[str, Tensor]:
        """Its parameters and buffers by name: the Tensors themselves, not copies."""
        return {name: value for name, value in self._walk() if not isinstance(value, Layer)}

    def set_state_dict(self, state: Mapping[str, Any]) -> None:
        """Copy arrays or Tensors in. If any name is missing, unexpected or misshapen, raise and change nothing."""
        load_state(self.state_dict(), state, type(self).__name__)

    def train(self) -> Self:
        return self._set_training(True)

    def eval(self) -> Self:
        """Turn dropout off and use running statistics. Gradients still flow."""
        return self._set_training(False)

    def _set_training(self, training: bool) -> Self:
        self.training = training
        for layer in self.sublayers():
            layer._inherit_mode(training)
        return self

    def _inherit_mode(self, training: bool) -> None:
        """Follow a parent's `train` or `eval`. This layer's own is not called, as in Paddle."""
        self.training = training

    def clear_gradients(self) -> None:
        for parameter in self.parameters():
            parameter.clear_grad()

    def to(self, device: Any) -> Self:
        """Move every Tensor among its attributes and its sublayers' to `device`, as the same objects.

        Their gradients follow, and so does the state of any optimiser that trains them.
        """
        layers: list[Layer] = [self, *self.sublayers()]
        move([tensor for layer in layers for tensor in layer._own_tensors()], device)
        return self

    def _own_tensors(self) -> list[Tensor]:
        return [value for item in self._members() for _, value in _expand(*item) if isinstance(value, Tensor)]

    def astype(self, dtype: Any) -> Self:
        """Cast its floating-point parameters and buffers. Do this before making an optimiser for them.

        Complex ones stay complex, with parts of that precision.
        """
        if np.dtype(dtype).kind != "f":
            raise TypeError(f"a layer's parameters must be floats, not {np.dtype(dtype)}")
        for tensor in self.state_dict().values():
            if tensor.dtype.kind in "fc":
                least = np.complex64 if tensor.dtype.kind == "c" else dtype
                tensor._restart(tensor.numpy().astype(np.promote_types(dtype, least)))
        return self

    def __repr__(self) -> str:
        lines = [f"{name}: {tensor.dtype}{list(tensor.shape)}" for name, tensor in self.state_dict().items()]
        return f"{type(self).__name__}({', '.join(lines)})"


def _expand(name: str, value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, FunctionTransform):  # `ts.checkpoint(layer)` is still a sublayer
        return _expand(name, value.fn)
    if not isinstance(value, (list, tuple, dict)):
        return [(name, value)]
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return [found for key, item in items for found in _expand(f"{name}.{key}", item)]


def _distinct(named: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    first: dict[int, tuple[str, Any]] = {}
    for item in named:
        first.setdefault(id(item[1]), item)
    return list(first.values())


class LayerList(Layer):
    """A list of layers, named by position."""

    def __init__(self, layers: Iterable[Any] = ()) -> None:
        self.layers: list[Any] = []
        self.extend(layers)

    def _members(self) -> list[tuple[str, Any]]:
        others = [item for item in super()._members() if item[0] != "layers"]
        return [(str(position), layer) for position, layer in enumerate(self.layers)] + others

    def append(self, layer: Any) -> None:
        if not callable(layer) or isinstance(layer, type):
            raise TypeError(f"a {type(self).__name__} holds layers or functions, not {layer!r}")
        self.layers.append(layer)

    def extend(self, layers: Iterable[Any]) -> None:
        for layer in layers:
            self.append(layer)

    def __len__(self) -> int:
        return len(self.layers)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.layers)

    def __getitem__(self, position: int) -> Any:
        return self.layers[position]

    def __setitem__(self, position: int, layer: Any) -> None:
        self.layers[position] = layer


class Sequential(LayerList):
    """Layers or plain functions, each applied to the result of the one before."""

    def __init__(self, *layers: Any) -> None:
        super().__init__(layers)

    def __getitem__(self, position: int | slice) -> Any:
        return Sequential(*self.layers[position]) if isinstance(position, slice) else self.layers[position]

    def forward(self, x: Any) -> Any:
        for layer in self.layers:
            x = layer(x)
        return x
