"""Each contender's best reasonable form of a case, as a function of no arguments; None where it has none.

That function gives the value, or `(value, gradients)`. JAX and torch swap the `np` of `workloads` for their own,
so a process builds one of them at most.
"""

import functools
import importlib.util
import inspect
import types
from unittest import mock

import numpy as np
import optree

from . import derivatives, recursion, workloads
from .loop_nests import LOOP_NESTS

_LOOP_BODIES = {"lstm": "lstm_cell", "adaptive_ode": "heun_step", "sinkhorn": "sinkhorn_step"}


def tostatic(case, args, input_spec=None):
    import tostatic as ts

    function = ts.value_and_grad(case.function) if case.differentiate else case.transform(ts, case.function)
    static = ts.to_static(function, input_spec=input_spec)
    return lambda: static(*args)


def tensors(case, args, converted=True):
    """A forward call on Tensors, then `loss.backward()`."""
    import tostatic as ts

    forward = ts.to_static(case.function) if converted else case.function
    weights = optree.tree_map(ts.Parameter, args[0])
    leaves, rest = optree.tree_leaves(weights), [ts.to_tensor(arg) for arg in args[1:]]

    def step():
        for leaf in leaves:
            leaf.clear_grad()
        loss = forward(weights, *rest)
        loss.backward()
        return loss, [leaf.grad for leaf in leaves]

    return step


def numpy(case, args):
    return None if case.differentiate else lambda: case.function(*args)


def autograd(case, args):
    import autograd.numpy

    value_and_grad = autograd.value_and_grad(case.function)

    def step():
        workloads.np = autograd.numpy
        result = value_and_grad(*args)
        workloads.np = np
        return result

    return step if case.differentiate else None


def numba(case, args):
    """It has no gradients, nor `keepdims`."""
    name = case.function.__name__
    if name not in (*LOOP_NESTS, *recursion.RECURSIONS, "tiny", "jacobi", "dtw"):
        return None
    import numba

    if name in recursion.RECURSIONS:  # Numba calls only functions that it has compiled.
        helpers = inspect.getmembers(recursion, inspect.isfunction)
        vars(recursion).update({helper: numba.njit(function) for helper, function in helpers})
        return lambda: getattr(recursion, name)(*args)
    jitted = numba.njit(case.function)
    return lambda: jitted(*args)


def jax(case, args):
    import jax

    from . import jax_ports

    jax.config.update("jax_enable_x64", True)
    name = case.function.__name__
    function = getattr(jax_ports, name, case.function)
    if name in ("adaptive_ode", "sinkhorn"):
        function = functools.partial(function, trips=_count_trips(case, args))
    workloads.np = derivatives.np = jax.numpy
    function = case.transform(jax, function)
    jitted, placed = jax.jit(jax.value_and_grad(function) if case.differentiate else function), jax.device_put(args)
    if case.differentiate:
        return lambda: jax.block_until_ready(jitted(*placed))
    return lambda: jitted(*placed).block_until_ready()


def _count_trips(case, args):
    body = _LOOP_BODIES[case.function.__name__]
    with mock.patch.object(workloads, body, wraps=getattr(workloads, body)) as counted:
        case.function(*args)
    return counted.call_count


def torch(case, args, compiled=False):
    if case.function is workloads.dtw:  # 90,000 trips of scalar ops
        return None
    import torch

    _use_torch_ops(torch)
    function = _torch_form(case.function, torch.compile if compiled else lambda f: f)
    placed = optree.tree_map(lambda x: torch.from_numpy(x) if isinstance(x, np.ndarray) else x, args)
    if not case.differentiate:
        return lambda: function(*placed)
    weights = [x.requires_grad_() for x in optree.tree_leaves(placed[0])]

    def step():
        loss = function(*placed)
        return loss.detach(), torch.autograd.grad(loss, weights)

    return step


def _use_torch_ops(torch):
    same = ["tanh", "exp", "log", "sqrt", "abs", "stack", "swapaxes", "squeeze", "sum", "mean"]
    workloads.np = types.SimpleNamespace(
        **{name: getattr(torch, name) for name in same},
        maximum=torch.clamp_min,
        max=lambda x, axis=(), keepdims=False: torch.amax(x, axis, keepdims),
    )
    workloads.sigmoid, workloads.logsumexp = torch.sigmoid, torch.logsumexp
    workloads.layer_norm = lambda x: torch.nn.functional.layer_norm(x, x.shape[-1:])


def _torch_form(function, compile):
    """A loop stays in Python and its body is compiled, which is torch's own advice."""
    if body := _LOOP_BODIES.get(function.__name__):
        setattr(workloads, body, compile(getattr(workloads, body)))
        return function
    if function is not workloads.jacobi:
        return compile(function)

    @compile
    def sweep(g):
        g[1:-1, 1:-1] = 0.25 * (g[:-2, 1:-1] + g[2:, 1:-1] + g[1:-1, :-2] + g[1:-1, 2:])

    def jacobi(grid, steps):
        grid = grid.clone()
        for _ in range(steps):
            sweep(grid)
        return grid

    return jacobi


CONTENDERS = {
    "tostatic": tostatic,
    "NumPy": numpy,
    "autograd": autograd,
    "Numba": numba,
    "JAX": jax,
    "torch": torch,
    "torch.compile": functools.partial(torch, compiled=True),
}


def package_of(contender):
    return contender.lower().partition(".")[0]


def installed():
    return [name for name in CONTENDERS if importlib.util.find_spec(package_of(name))]
