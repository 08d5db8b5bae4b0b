"""Takes the user's exception classes out of a program's handlers, since a file knows only built-in ones.

Most need nothing: capture has already led each `raise` to the clause that takes it. What remains are the tests that
the program makes on an error when it runs. `except Diverged` round a NumPy function is such a test, and is always
false, as NumPy knows no such class. Round a custom op it may be true, so that cannot be saved.
"""

from __future__ import annotations

from collections import defaultdict
from typing import NoReturn

from tostatic_runtime.archive.data import built_in_base
from tostatic_runtime.archive.objects import ObjectFlow
from tostatic_runtime.custom.calls import custom
from tostatic_runtime.errors import UnsupportedError, is_wildcard, takes
from tostatic_runtime.ir import Errors, Node, Program
from tostatic_runtime.ir.exits import has_pads
from tostatic_runtime.ops.primitives.effects import check, print_
from tostatic_runtime.ops.primitives.exceptions import error_matches, reraise

from ..capture.boundary.roles import is_library_class


def keep_built_in_classes(program: Program) -> None:
    """Drop the other classes from each `error_matches`. Refuses if a handler could tell."""
    if not any(map(has_pads, program.bodies)):
        return
    flow = ObjectFlow(program)
    tests = [node for node in flow.nodes if node.op is error_matches]
    _check_raises(flow, tests)
    _check_library_errors(flow, tests)
    for test in tests:
        test.attrs = {"classes": _kept(test)}


def _kept(test: Node) -> Errors:
    return tuple(cls for cls in test.attrs["classes"] if built_in_base(cls) is cls)


def _check_raises(flow: ObjectFlow, tests: list[Node]) -> None:
    raises: dict[type[BaseException], list[Node]] = defaultdict(list)
    for node in flow.nodes:
        if node.op is check and built_in_base(node.attrs["error"]) is not node.attrs["error"]:
            raises[node.attrs["error"]].append(node)
    for cls, nodes in raises.items():
        reached = flow.reached_from(nodes)
        for test in (test for test in tests if test.inputs[0] in reached):
            if takes(test.attrs["classes"], cls) != takes(_kept(test), built_in_base(cls)):
                _refuse(test, cls)
        for node in flow.nodes:
            if _shown_classes(node) & reached:
                _refuse(node, cls)


def _check_library_errors(flow: ObjectFlow, tests: list[Node]) -> None:
    """A custom op may raise an error of any class, and a function that is left to NumPy one of any library's."""
    from_users = flow.reached_from(node for node in flow.nodes if node.op is custom)
    opaque = (node for node in flow.nodes if node.op not in (check, reraise) and not node.op.regions)
    from_libraries = flow.reached_from(node for node in opaque if any(map(is_wildcard, node.op.raises(node))))
    for test in tests:
        for cls in test.attrs["classes"]:
            may_be_raised = test.inputs[0] in (from_libraries if is_library_class(cls) else from_users)
            if may_be_raised and not issubclass(cls, _kept(test)):
                _refuse(test, cls)


def _shown_classes(node: Node) -> set[object]:
    """The operands whose class a `print` shows."""
    fields = (part for part in node.attrs["template"] if not isinstance(part, str)) if node.op is print_ else ()
    return {node.inputs[k] for k, conversion, _ in fields if conversion in ("class", "r", "a")}


def _refuse(node: Node, cls: type[BaseException]) -> NoReturn:
    raise UnsupportedError(
        f"This tells a `{cls.__name__}` from a `{built_in_base(cls).__name__}` when the program runs, and a saved "
        "program knows only built-in exception classes.",
        "test for a built-in class, or handle the error outside the function that you save.",
        source=node.source,
    )
