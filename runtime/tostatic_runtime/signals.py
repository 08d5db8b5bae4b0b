"""Holds back Ctrl-C, and any other exception of a signal handler, while code runs that must not be cut short.

Python cannot block its handlers, so for the length of a hold each one is wrapped. It still runs at once, but what it
raises is kept until `raise_held` is called or the hold ends. Handlers run only in the main thread.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` makes an enum of each result, at ten times the cost
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from . import system

P = ParamSpec("P")
R = TypeVar("R")

# The signals that programs use to stop work. To ask about all 64 would take several microseconds.
_NAMES = "INT", "TERM", "HUP", "QUIT", "ALRM", "VTALRM", "PROF", "XCPU", "USR1", "USR2"
_SIGNALS = [getattr(_signal, f"SIG{name}") for name in _NAMES]

held: list[BaseException] = []  # at most one; native code looks at its length


class _ThreadState(threading.local):
    is_holding = False


_state = _ThreadState()


class _DeferringHandler:
    """`action` is the system's own record, which a library may have changed since Python set it."""

    __slots__ = ("action", "handler", "number")

    def __init__(self, number: int, handler: Callable[..., object]) -> None:
        self.number, self.handler, self.action = number, handler, system.signal_action(number)

    def __call__(self, *arguments: Any) -> None:
        try:
            self.handler(*arguments)
        except BaseException as error:
            if not _state.is_holding:
                raise
            held[:] = held or [error]


class HeldSignals:
    """For a `with` block. It costs a few microseconds, and next to nothing inside another or in another thread."""

    __slots__ = ("_installed",)

    def __enter__(self) -> None:
        self._installed: list[_DeferringHandler] | None = None
        if _state.is_holding or not _is_main_thread():
            return
        self._installed = installed = []
        try:
            for number in _SIGNALS:
                if callable(handler := _signal.getsignal(number)) and type(handler) is not _DeferringHandler:
                    installed.append(_DeferringHandler(number, handler))
                    _signal.signal(number, installed[-1])
        except BaseException:
            _restore(installed)
            raise
        _state.is_holding = True

    def __exit__(self, *error: object) -> None:
        if (installed := self._installed) is None:
            return
        try:
            _restore(installed)
        finally:
            _state.is_holding, kept, held[:] = False, held[:], ()
            if installed:  # A handler that was back in place has raised.
                _restore(installed)
            if kept:
                raise kept.pop()


def _restore(installed: list[_DeferringHandler]) -> None:
    while installed:
        ours = installed[-1]
        if _signal.getsignal(ours.number) is ours:  # or else a host call has set another
            try:
                _signal.signal(ours.number, ours.handler)
            finally:
                system.set_signal_action(ours.number, ours.action)
        installed.pop()


def _is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def raise_held() -> None:
    if held and _is_main_thread():
        raise held.pop()


def interruptible(function: Callable[P, R]) -> Callable[P, R]:
    """The function with any hold lifted while it runs. What has been held is raised before it starts."""

    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        if not _state.is_holding:
            return function(*args, **kwargs)
        _state.is_holding = False
        try:
            raise_held()
            return function(*args, **kwargs)
        finally:
            _state.is_holding = True

    return run
