"""Functions, and the `call` op. A program holds the functions that its calls reach, so they may be recursive.

The size symbols of a function belong to one call of it. Those of its parameters stand for the operands' sizes, so a
symbol that two parameters share says that their sizes are equal, which each call must prove. A declared result keeps a
size that is fixed or is a parameter's; any other is unknown to the caller.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from . import sizes
from .descriptor import Descriptor
from .exits import CALLER, LandingPad, each_with_cover, errors_at, has_pads, needs_cover
from .graph import Block, Node, Value
from .op import Errors, InternalOp, structural
from .regions import Flow
from .sizes import RAGGED, UNSET, Dim


@dataclass(eq=False, repr=False)
class Function:
    """A named block that reads nothing but its arguments. Its results are declared, so that its body can call it."""

    name: str
    body: Block
    results: list[Descriptor]

    @classmethod
    def declare(cls, name: str, parameters: Sequence[Descriptor], results: Sequence[Descriptor]) -> Function:
        """A function with an empty body, which `Builder.define` fills."""
        return cls(name, Block([Value(type.but()) for type in parameters]), [type.but() for type in results])

    @property
    def parameters(self) -> list[Descriptor]:
        return [arg.type for arg in self.body.args]

    @property
    def is_recursive(self) -> bool:
        return self in functions_called(self.body)

    @property
    def can_be_inlined(self) -> bool:
        """Not if it has a pad, which would cover the caller's later nodes and hide the caller's own pad."""
        return not self.is_recursive and not has_pads(self.body)

    @property
    def errors(self) -> Errors:
        """All that may leave it, once it has been entered."""
        found: list[type[BaseException]] = []
        reached = [self]
        for node in (node for function in reached for node in _uncaught(function.body)):
            if node.op is not CALL:
                found += errors_at(node, unnamed=KeyboardInterrupt)
            elif callee_of(node) not in reached:
                reached.append(callee_of(node))
            else:
                found += [RecursionError] * (RecursionError not in found and callee_of(node).is_recursive)
        found += [RecursionError for function in reached[1:] if function.is_recursive]
        return tuple(dict.fromkeys(found))

    def add_parameter(self, type: Descriptor) -> Value:
        """A new last parameter. Each call must then be given an operand for it."""
        return self.body.add_arg(type)

    def add_result(self, yielded: Value, type: Descriptor) -> None:
        """A new last result. Each call must then be given an output for it."""
        self.results.append(type)
        self.body.yields.append(yielded)

    def results_for(self, operands: Sequence[Descriptor]) -> list[Descriptor]:
        """The descriptors of a call's results. Raises TypeError unless the operands are proved to fit."""
        bound = _bound_sizes(self.parameters, operands)
        if bound is None:
            raise TypeError(f"`{self.name}` takes ({_listed(self.parameters)}), not ({_listed(operands)})")
        return [_with_sizes(result, bound) for result in self.results]

    def accepts(self, operands: Sequence[Descriptor]) -> bool:
        return _bound_sizes(self.parameters, operands) is not None

    def result_fault(self) -> str | None:
        """Whether its body yields something that the declared results do not describe."""
        found, own = [value.type for value in self.body.yields], {dim for x in self.parameters for dim in _dims(x)}
        if _are_alike(self.results, found):
            pairs = (pair for a, b in zip(self.results, found, strict=True) for pair in _size_pairs(a, b))
            if all(a == b or not (sizes.is_fixed(a) or a in own) for a, b in pairs):
                return None
        return f"yields ({_listed(found)}) where ({_listed(self.results)}) is declared"

    def __repr__(self) -> str:
        return self.name


def _call_errors(call: Node) -> Errors:
    callee = callee_of(call)
    return tuple(dict.fromkeys(callee.errors + (RecursionError,) * callee.is_recursive))


def _uncaught(block: Block) -> Iterator[Node]:
    """The nodes, at any depth, whose errors lead to no handler."""
    return (node for node, pad in each_with_cover(block) if pad is None or LandingPad(pad).label == CALLER)


# `call(*operands, callee=function)`. It counts as an effect, so that a pass which does not look into the callee leaves
# it in place.
CALL = InternalOp(
    "call",
    structural,
    lambda *operands, callee: callee.results_for(operands),
    raises=_call_errors,
    effect=True,
    many=True,
)


def callee_of(call: Node) -> Function:
    return call.attrs["callee"]  # type: ignore[no-any-return]


def call_flows(call: Node) -> list[Flow]:
    """The edges from a call's operands to its callee's parameters, and from what that yields to the call's results."""
    body = callee_of(call).body
    return [Flow(*ends) for ends in zip([*call.inputs, *body.yields], [*body.args, *call.outputs], strict=True)]


def may_reach_pad(node: Node) -> bool:
    """Whether a back end must give this node a way to its pad. Any call has one, whatever its callee holds now."""
    return node.op is CALL or needs_cover(node)


def calls_in(block: Block) -> Iterator[Node]:
    return (node for node in block.walk() if node.op is CALL)


def functions_called(block: Block) -> list[Function]:
    """Every function that running the block may reach, each once."""
    return _reached(block, lambda body: map(callee_of, calls_in(body)))


def functions_held(block: Block) -> list[Function]:
    """Those, and the functions that other ops have as attributes, for their gradient rules to use."""
    return _reached(block, lambda body: (x for node in body.walk() for x in node.attrs.values() if type(x) is Function))


def _reached(block: Block, named_in: Callable[[Block], Iterable[Function]]) -> list[Function]:
    found = list(dict.fromkeys(named_in(block)))
    seen = set(found)
    for function in found:
        for callee in named_in(function.body):
            if callee not in seen:
                seen.add(callee)
                found.append(callee)
    return found


def with_any_sizes(type: Descriptor) -> Descriptor:
    return type.keeping_sizes(lambda dim: False).with_symbols()


def _dims(type: Descriptor) -> list[Dim]:
    return [dim for dim in (*type.shape, type.known) if dim is not None and dim != RAGGED]


def _are_alike(declared: Sequence[Descriptor], given: Sequence[Descriptor]) -> bool:
    return len(declared) == len(given) and all(map(Descriptor.is_like, declared, given))


def _size_pairs(declared: Descriptor, given: Descriptor) -> list[tuple[Dim, Dim]]:
    """The declared sizes that claim something, each with the given one. An empty tensor array fits any."""
    pairs = [(a, b) for a, b in zip(declared.shape, given.shape, strict=True) if a != RAGGED and b != UNSET]
    if declared.known is None:
        return pairs
    return [*pairs, (declared.known, sizes.fresh(nonnegative=False) if given.known is None else given.known)]


def _bound_sizes(parameters: Sequence[Descriptor], operands: Sequence[Descriptor]) -> dict[Dim, Dim] | None:
    """The operand's size for each size of a parameter, or None unless the operands are proved to fit."""
    if not _are_alike(parameters, operands):
        return None
    bound: dict[Dim, Dim] = {}
    for parameter, operand in zip(parameters, operands, strict=True):
        for own, given in _size_pairs(parameter, operand):
            may_be_negative = parameter.is_integer and sizes.is_nonnegative(own) and not sizes.is_nonnegative(given)
            is_fixed = sizes.is_fixed(own)
            if given == RAGGED or may_be_negative or (own if is_fixed else bound.setdefault(own, given)) != given:
                return None
    # A formula such as `n + 1` holds only among the caller's own symbols, as in a block that was outlined.
    renamed = {own for own, given in bound.items() if own != given}
    is_proved = all(sizes.is_symbol(own) or renamed.isdisjoint([own, *_symbols(own)]) for own in bound)
    return bound if is_proved else None


def _with_sizes(result: Descriptor, bound: dict[Dim, Dim]) -> Descriptor:
    """A declared result as the caller sees it."""
    shape = tuple(dim if sizes.is_fixed(dim) else bound.get(dim, RAGGED) for dim in result.shape)
    return result.but(shape=shape).with_symbols()


def _symbols(dim: Dim) -> list[Dim]:
    return [sizes.function_of(atom.name, *atom.operands) for atom in sizes.nested_atoms_of(dim)]


def _listed(types: Sequence[Descriptor]) -> str:
    return ", ".join(map(str, types))
