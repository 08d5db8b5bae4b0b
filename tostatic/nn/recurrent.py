"""Recurrent layers."""

from __future__ import annotations

from typing import Any

import numpy as np

from . import functional, random
from .checks import check_probability, check_sizes
from .functional import linear, sigmoid
from .layer import Layer

_DIRECTIONS = {"forward": ("",), "bidirect": ("", "_reverse"), "bidirectional": ("", "_reverse")}


class _Recurrent(Layer):
    """A stack of layers, each run in one direction or both. Subclasses give `_scan`, for one of those runs."""

    gates: int
    state_count: int

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        direction: str = "forward",
        time_major: bool = False,
        dropout: float = 0.0,
    ) -> None:
        check_sizes(input_size=input_size, hidden_size=hidden_size, num_layers=num_layers)
        check_probability(dropout)
        if direction not in _DIRECTIONS:
            raise ValueError(f"direction must be 'forward' or 'bidirect', not {direction!r}")
        directions, width = _DIRECTIONS[direction], self.gates * hidden_size
        self.hidden_size, self.time_major, self.dropout = hidden_size, time_major, dropout
        self.suffixes = tuple(tuple(f"_l{depth}{way}" for way in directions) for depth in range(num_layers))
        for depth, suffixes in enumerate(self.suffixes):
            features = hidden_size * len(directions) if depth else input_size
            shapes = {"weight_ih": (width, features), "weight_hh": (width, hidden_size)}
            for suffix in suffixes:
                for name, shape in {**shapes, "bias_ih": (width,), "bias_hh": (width,)}.items():
                    setattr(self, name + suffix, random.uniform_parameter(shape, hidden_size))

    def _scan(self, x: Any, states: list[Any], weights: list[Any]) -> tuple[Any, list[Any]]:
        """The hidden state after each step of `x` (time, batch, features), and the last states."""
        raise NotImplementedError

    def _run(self, inputs: Any, initial: Any) -> tuple[Any, list[Any]]:
        if inputs.ndim != 3 or inputs.shape[0 if self.time_major else 1] == 0:
            order = "time, batch" if self.time_major else "batch, time"
            raise ValueError(f"a recurrent layer takes ({order}, features) with a step or more, not {inputs.shape}")
        x = inputs if self.time_major else np.swapaxes(inputs, 0, 1)
        self._check_states(initial, x.shape[1])
        finals: list[list[Any]] = []
        for suffixes in self.suffixes:
            x = functional.dropout(x, self.dropout, self.training) if finals else x
            sequences: list[Any] = []
            for suffix in suffixes:
                weights = [getattr(self, name + suffix) for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")]
                states = self._start(initial, len(finals), x.shape[1], np.result_type(x.dtype, weights[0].dtype))
                sequence, last = self._scan(x[::-1] if sequences else x, states, weights)
                sequences.append(sequence[::-1] if sequences else sequence)
                finals.append(last)
            x = np.concatenate(sequences, axis=2) if len(sequences) > 1 else sequences[0]
        stacked = [np.stack([last[k] for last in finals]) for k in range(self.state_count)]
        return x if self.time_major else np.swapaxes(x, 0, 1), stacked

    def _check_states(self, initial: Any, batch: Any) -> None:
        shape = len(self.suffixes) * len(self.suffixes[0]), batch, self.hidden_size
        for state in () if initial is None else initial:
            if state.shape != shape:
                raise ValueError(f"an initial state must be (layers * directions, batch, hidden) = {shape}")

    def _start(self, initial: Any, run: int, batch: Any, dtype: Any) -> list[Any]:
        if initial is None:
            return [np.zeros((batch, self.hidden_size), dtype) for _ in range(self.state_count)]
        return [state[run].astype(dtype) for state in initial]


class LSTM(_Recurrent):
    """Takes (batch, time, features), or with `time_major` (time, batch, features); returns `outputs, (h, c)`.

    States are (layers * directions, batch, hidden). The gates are in the order input, forget, cell, output.
    """

    gates, state_count = 4, 2

    def forward(self, inputs: Any, initial_states: Any = None) -> tuple[Any, tuple[Any, Any]]:
        if initial_states is not None and not (isinstance(initial_states, (tuple, list)) and len(initial_states) == 2):
            raise TypeError("the initial_states of an LSTM must be a pair (h, c)")
        outputs, (h, c) = self._run(inputs, initial_states)
        return outputs, (h, c)

    def _scan(self, x: Any, states: list[Any], weights: list[Any]) -> tuple[Any, list[Any]]:
        (h, c), (weight_ih, weight_hh, bias_ih, bias_hh) = states, weights
        driven, recurrent, n = linear(x, weight_ih.T, bias_ih + bias_hh), weight_hh.T, h.shape[1]
        hidden = []
        for step in range(x.shape[0]):
            gates = driven[step] + h @ recurrent
            c = sigmoid(gates[:, n : 2 * n]) * c + sigmoid(gates[:, :n]) * np.tanh(gates[:, 2 * n : 3 * n])
            h = sigmoid(gates[:, 3 * n :]) * np.tanh(c)
            hidden.append(h)
        return np.stack(hidden), [h, c]


class GRU(_Recurrent):
    """Takes (batch, time, features), or with `time_major` (time, batch, features); returns `outputs, h`.

    The state is (layers * directions, batch, hidden). The gates are in the order reset, update, candidate.
    """

    gates, state_count = 3, 1

    def forward(self, inputs: Any, initial_states: Any = None) -> tuple[Any, Any]:
        outputs, (h,) = self._run(inputs, None if initial_states is None else [initial_states])
        return outputs, h

    def _scan(self, x: Any, states: list[Any], weights: list[Any]) -> tuple[Any, list[Any]]:
        (h,), (weight_ih, weight_hh, bias_ih, bias_hh) = states, weights
        driven, recurrent, n = linear(x, weight_ih.T, bias_ih), weight_hh.T, h.shape[1]
        hidden = []
        for step in range(x.shape[0]):
            new, old = driven[step], h @ recurrent + bias_hh
            reset, update = sigmoid(new[:, :n] + old[:, :n]), sigmoid(new[:, n : 2 * n] + old[:, n : 2 * n])
            candidate = np.tanh(new[:, 2 * n :] + reset * old[:, 2 * n :])
            h = candidate + update * (h - candidate)
            hidden.append(h)
        return np.stack(hidden), [h]
