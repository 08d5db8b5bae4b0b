"""The op that calls any other pure function of NumPy, SciPy or `math`.

Its attributes are plain data: `function`, a public dotted name; `template`, the arguments as nested tuples with
operands by number; and `results`, the kind, dtype and sizes of each result, with None for a size that may vary.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ...errors import HostCallCure, UnsupportedError
from ...ir import Descriptor, DType, Errors, Kind, Node, Op, Schema, active, computed, conform, describe, sizes
from ...ir.descriptor import WEAK_DTYPES, python_type
from ...ir.schema import Operands, each, is_dtype, is_kind, is_operand, is_shape, row
from ...tracebacks import Source, caller_at
from ..operands.operand import Flat, Operand, ValueOperand, kind_of
from ..operands.queries import dims_of, dtype_of, known_of
from ..operands.trials import sample_numbers, trial_call
from .conversion import cast
from .filters import FILTERS, Filters, applied, traced_filters
from .purity import HOST_CALL, public_name, resolve, sizes_follow_from_shapes
from .shapes import broadcast_errors, broadcast_shapes

Template = tuple[Any, ...]
Result = tuple[Kind, DType, tuple[int | None, ...]]
_CONTAINERS: dict[str, Callable[..., Any]] = {"list": list, "tuple": tuple, "slice": lambda parts: slice(*parts)}
are_results = each(row(is_kind, is_dtype, is_shape))


def is_call_template(template: Any, operands: Operands) -> bool:
    tag, *parts = template
    if tag in ("operand", "value"):
        return len(parts) == 1 and (tag == "value" or is_operand(parts[0], operands))
    return tag in _CONTAINERS and all(is_call_template(part, operands) for part in parts)


def template_of(x: Any, operands: list[Any], function: str) -> Template:
    if isinstance(x, Operand | Flat | np.generic | np.ndarray) and not isinstance(x, str):
        operands.append(x.copy() if isinstance(x, Flat) else x)
        return "operand", len(operands) - 1
    if isinstance(x, list | tuple | range | slice):
        parts = (x.start, x.stop, x.step) if isinstance(x, slice) else x
        tag = "slice" if isinstance(x, slice) else "tuple" if isinstance(x, tuple) else "list"
        return tag, *(template_of(part, operands, function) for part in parts)
    if x is None or isinstance(x, int | float | complex | str | np.dtype):
        return "value", x
    if isinstance(x, type) and (x in WEAK_DTYPES or issubclass(x, np.generic)):
        return "value", np.dtype(x)
    raise UnsupportedError(f"`{function}` is given a {type(x).__name__}, which a program cannot hold.", HOST_CALL)


def filler(template: Template) -> Callable[[Sequence[Any]], Any]:
    """A function from operands to what the template stands for."""
    tag, *parts = template
    if tag not in _CONTAINERS:
        return operator.itemgetter(parts[0]) if tag == "operand" else lambda operands: parts[0]
    make, fillers = _CONTAINERS[tag], list(map(filler, parts))
    if is_fixed(template):
        fixed = make([fill(()) for fill in fillers])
        return lambda operands: fixed
    return lambda operands: make([fill(operands) for fill in fillers])


def is_fixed(template: Template) -> bool:
    """Whether it is the same object each time. A list never is, since its receiver may write to it."""
    tag, *parts = template
    return tag == "value" or (tag in ("tuple", "slice") and all(map(is_fixed, parts)))


def leaves_of(result: Any) -> list[Any]:
    return [leaf for item in result for leaf in leaves_of(item)] if isinstance(result, list | tuple) else [result]


def rebuilt(like: Any, leaves: Iterator[Any]) -> Any:
    if not isinstance(like, list | tuple):
        return next(leaves)
    items = [rebuilt(item, leaves) for item in like]
    if all(map(operator.is_, items, like)):
        return like
    if getattr(like, "__dict__", None):
        raise UnsupportedError(f"A {type(like).__name__} holds more than its items.", HOST_CALL)
    return type(like)(*items) if hasattr(like, "_fields") else type(like)(items)


def _run(function: str, template: Template, operands: Sequence[Any], source: Source | None = None) -> Any:
    """The function's result on copies of the operands, once it is seen to have neither written nor kept them."""
    fn = resolve(function)
    given = operands if isinstance(fn, np.ufunc) else [np.copy(x) if isinstance(x, np.ndarray) else x for x in operands]
    arrays = [(x, copy) for x, copy in zip(operands, given, strict=True) if copy is not x]
    args, kwargs = filler(template)(given)
    result = caller_at(source)(fn, args, dict(kwargs))
    if any(x.tobytes() != copy.tobytes() for x, copy in arrays):
        raise UnsupportedError(f"`{function}` writes to an argument here.", "use a form that returns a new array.")
    if any(_is_view(leaf, [copy for _, copy in arrays]) for leaf in leaves_of(result)):
        cure = HostCallCure("index or reshape the array instead, or use `ts.host_call` if a copy will do.")
        raise UnsupportedError(f"`{function}` gives a view of its argument, which would become a copy.", cure)
    return result


def _is_view(leaf: Any, arrays: Sequence[Any]) -> bool:
    return isinstance(leaf, np.ndarray) and any(np.may_share_memory(leaf, x) for x in arrays)


def _is_numbers(leaf: Any) -> bool:
    return (type(leaf) in (np.ndarray, *WEAK_DTYPES) or isinstance(leaf, np.generic)) and dtype_of(leaf).kind in "biufc"


def _numbers_of(function: str, result: Any) -> list[Any]:
    for leaf in leaves_of(result):
        if not _is_numbers(leaf):
            raise UnsupportedError(f"`{function}` gives a {type(leaf).__name__} that is not numbers.", HOST_CALL)
    return leaves_of(result)


def matches_prediction(leaf: Any, result: Result) -> bool:
    kind, dtype, shape = result
    sizes_fit = np.ndim(leaf) == len(shape) and all(n in (None, m) for m, n in zip(np.shape(leaf), shape, strict=True))
    return sizes_fit and (kind_of(leaf), dtype_of(leaf)) == (kind, dtype)


def exact_test(result: Result) -> Callable[[Any], bool]:
    """A quick test that nearly all leaves pass if they are as predicted, and no others do."""
    kind, dtype, shape = result
    if kind is not Kind.ARRAY:
        exact = python_type(dtype) if kind is Kind.WEAK else dtype.type
        return lambda leaf: type(leaf) is exact
    if None in shape:
        return lambda leaf: matches_prediction(leaf, result)
    return lambda leaf: type(leaf) is np.ndarray and leaf.dtype == dtype and leaf.shape == shape


def _kernel(
    *operands: Any,
    function: str,
    template: Template,
    results: Sequence[Result] | list[Any],
    filters: Filters = (),
    source: Source | None = None,
) -> Any:
    with applied(filters):
        result = _run(function, template, operands, source)
    leaves = _numbers_of(function, result)
    if isinstance(results, list):  # eagerly nothing is predicted, and the caller wants to know how they nest
        results.append(result)
    elif len(leaves) != len(results) or not all(map(matches_prediction, leaves, results)):
        found = ", ".join(str(describe(leaf)) for leaf in leaves)
        raise UnsupportedError(f"The type of `{function}`'s result depends on the data: now it is {found}.", HOST_CALL)
    return tuple(np.int64(leaf).item() if type(leaf) is int else leaf for leaf in leaves)


def _bind(
    *, function: str, template: Template, results: Sequence[Result], filters: Filters = (), source: Source | None = None
) -> Callable[..., Any]:
    """Makes operands read-only rather than copy and compare them. `_kernel` looks into anything unusual."""
    carefully = functools.partial(_kernel, function=function, template=template, results=results, source=source)
    if filters:
        return np.errstate(all="ignore")(functools.partial(carefully, filters=filters))
    fn, fill, tests = resolve(function), filler(template), list(map(exact_test, results))
    call = caller_at(source)

    @np.errstate(all="ignore")
    def run(*operands: Any) -> Any:
        for x in operands:
            if type(x) is np.ndarray:
                x.setflags(write=False)
        args, kwargs = fill(operands)
        try:
            leaves = leaves_of(call(fn, args, dict(kwargs)))
        except Exception:
            pass
        else:
            is_exact = len(leaves) == len(tests) and all(map(operator.call, tests, leaves))
            if is_exact and not any(map(_is_read_only, leaves)):  # as a view of an operand would be
                return tuple(leaves)
        return carefully(*operands)

    return run


def _is_read_only(leaf: Any) -> bool:
    return type(leaf) is np.ndarray and not leaf.flags.writeable


def is_ufunc_call(function: str, template: Template) -> bool:
    fn = resolve(function)
    return (
        isinstance(fn, np.ufunc)
        and not fn.signature
        and all(part[0] in ("operand", "value") for part in template[1][1:])
    )


def _infer(
    *operands: Descriptor, function: str, template: Template, results: Sequence[Result], **_: Any
) -> list[Descriptor]:
    if is_ufunc_call(function, template):
        return [computed(dtype, broadcast_shapes(*(x.shape for x in operands))) for _, dtype, _ in results]
    return [Descriptor(k, dtype, tuple(sizes.fresh() if n is None else n for n in dims)) for k, dtype, dims in results]


def _raises(node: Node) -> Errors:
    function = node.attrs["function"]
    takes_any_number = is_ufunc_call(function, node.attrs["template"]) and resolve(function) is not np.power
    return broadcast_errors(node) if takes_any_number else (Exception,)


_ATTRIBUTES = {"function": lambda name, _: bool(resolve(name)), "template": is_call_template, "results": are_results}

generic = Op(
    "generic",
    _kernel,
    _infer,
    raises=_raises,
    many=True,
    bind=_bind,
    warns=True,
    named_by="function",
    schema=Schema("(N|l)*", _ATTRIBUTES, FILTERS),
)


def _sample(x: Any, attempt: int, rng: np.random.Generator) -> Any:
    """Data for `x` that is likely to be valid. Later attempts try other sizes and values."""
    if not isinstance(x, Operand):
        return x
    if isinstance(x, ValueOperand) and x.value.constant is not None:
        return x.value.constant
    shape = tuple(n if isinstance(n, int) else (4, 3, 32, 2, 1)[attempt // 3] for n in dims_of(x))
    if x.kind is Kind.LIST:
        return [sample_numbers(shape, x.dtype, attempt % 3, rng) for _ in range(3)]
    known = known_of(x)
    return conform(
        x.dtype.type(known) if isinstance(known, int) else sample_numbers(shape, x.dtype, attempt % 3, rng), x.kind
    )


def _probe(function: str, template: Template, operands: Sequence[Any]) -> Any:
    rng, failure = np.random.default_rng(0), None
    for attempt in range(15):
        try:
            samples = [_sample(x, attempt, rng) for x in operands]
            return trial_call(_run, function, template, samples)
        except UnsupportedError:
            raise
        except Exception as error:
            failure = failure or error
    cause = f"The type of `{function}`'s result could not be found: on sample data it raised {failure!r}."
    raise UnsupportedError(cause, HostCallCure(f"check its arguments, or {HOST_CALL}"))


def _predicted(leaf: Any, fixed: bool) -> Result:
    return kind_of(leaf), dtype_of(leaf), np.shape(leaf) if fixed else (None,) * np.ndim(leaf)


def call_generic(fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    function = public_name(fn, kwargs)
    if isinstance(owner := getattr(fn, "__self__", None), np.ndarray | np.generic):
        args = [owner, *args]
    operands: list[Any] = []
    template = template_of((tuple(args), tuple(kwargs.items())), operands, function)
    if not any(isinstance(x, Operand) for x in operands):
        result = _run(function, template, operands)
        return rebuilt(result, map(_fresh, leaves_of(result)))
    if active.tracer is None:
        seen: list[Any] = []
        found = generic(*operands, function=function, template=template, results=seen)
        return rebuilt(seen[0], iter(found))
    like = _probe(function, template, operands)
    fixed = sizes_follow_from_shapes(function) and all(map(_has_fixed_layout, operands))
    results = tuple(_predicted(leaf, fixed) for leaf in _numbers_of(function, like))
    found = generic(*operands, function=function, template=template, results=results, **traced_filters())
    return rebuilt(like, iter(found))


def _fresh(leaf: Any) -> Any:
    """A constant array as one that a program makes anew on each call."""
    is_array = isinstance(leaf, np.ndarray) and _is_numbers(leaf)
    return cast(leaf, dtype=leaf.dtype, kind=Kind.ARRAY) if is_array and active.tracer else leaf


def _has_fixed_layout(x: Any) -> bool:
    """Whether no size can come from it that varies: neither its shape does, nor is it an integer that may be one."""
    may_be_size = isinstance(x, Operand) and x.dtype.kind in "biu" and x.ndim < 2 and not isinstance(known_of(x), int)
    return sizes.is_static(dims_of(x)) and kind_of(x) is not Kind.LIST and not may_be_size
