"""Checks of the arguments that several layers share."""

from __future__ import annotations

from typing import Any

import numpy as np

Pair = int | tuple[int, int]


def check_sizes(**sizes: Any) -> None:
    for name, size in sizes.items():
        if not isinstance(size, int | np.integer) or isinstance(size, bool) or size < 1:
            raise ValueError(f"{name} must be a positive integer, not {size!r}")


def check_probability(p: float) -> None:
    if not 0 <= p <= 1:
        raise ValueError(f"a dropout probability must be between 0 and 1, not {p}")


def check_flag(value: Any, name: str, hint: str = "") -> None:
    """Anything has a truth value, so an argument that was meant for another parameter would pass unnoticed."""
    if not isinstance(value, bool) and getattr(value, "dtype", None) != np.bool_:
        raise TypeError(f"{name} must be True or False, not a {type(value).__name__}{hint}")


def has_bias(bias_attr: bool | None) -> bool:
    """To Paddle, None asks for the default, which is a bias."""
    if bias_attr is None:
        return True
    check_flag(bias_attr, "bias_attr")
    return bias_attr


def is_tanh_form(approximate: bool | str) -> bool:
    """GELU's setting, as Paddle or torch spells it."""
    if approximate not in (False, True, "none", "tanh"):
        raise ValueError(f"approximate must be False, True, 'none' or 'tanh', not {approximate!r}")
    return approximate in (True, "tanh")


def padding_row(padding_idx: int, rows: int) -> int:
    if not -rows <= padding_idx < rows:
        raise ValueError(f"padding_idx {padding_idx} is not one of the {rows} rows")
    return padding_idx % rows


def pair(value: Pair, name: str, least: int = 1) -> tuple[int, int]:
    """A (height, width) setting, from one number or two."""
    both = tuple(value) if isinstance(value, (tuple, list)) else (value, value)
    if len(both) != 2 or not all([isinstance(n, (int, np.integer)) and n >= least for n in both]):
        raise ValueError(f"{name} must be one or two integers, each at least {least}, not {value!r}")
    return int(both[0]), int(both[1])


def as_array(x: Any) -> Any:
    """An array or a Tensor as it is; a number or a list as an array."""
    return np.asarray(x) if isinstance(x, (list, tuple, int, float)) else x


def check_indices(indices: Any, count: int, name: str) -> None:
    """NumPy would read a negative index from the end, which here can only hide a mistake."""
    if indices.dtype.kind not in "iu":
        raise TypeError(f"{name} must be integers, not {indices.dtype}")
    if np.any((indices < 0) | (indices >= count)):
        raise IndexError(f"{name} must be at least 0 and less than {count}")
