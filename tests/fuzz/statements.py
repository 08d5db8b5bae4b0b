"""Writes a function from its outline, which says how its blocks nest."""

import ast
import contextlib
import itertools
import re
import textwrap

import numpy as np

from fuzz import grammar
from fuzz.expressions import Expressions, Misfit, attempt, is_array, is_list, is_scalar, type_of

# The one variable that is assigned scalars of any type, so that its own depends on the path.
TOTAL = "total"
_CHANGES_OF_TOTAL = ["{0} += {1}", "{0} += {1}", "{0} = {1}", "{0} = min({0}, {1})", "{0} = max({1}, {0} - 1)"]
_RESULT = "RESULT"


def _indented(lines):
    return textwrap.indent("\n".join(lines), "    ").splitlines()


class Writer(Expressions):
    def __init__(self, random, samples, dtypes, *, long_loops, outer_state):
        super().__init__(random, samples, dtypes)
        self.allows_long_loop, self.loops, self.is_recursive = long_loops, 0, False
        self.effects = [*grammar.EFFECTS, *grammar.OUTER_CHANGES * outer_state]
        self.names = (f"v{k}" for k in itertools.count())
        self.summand = self.returning = None

    def function(self, parameters, outline):
        for name in parameters:
            self._declare(name)
        lines = self._prologue()
        self.returning = lambda: f"return {_RESULT}"
        body = [*self._block(outline), self.returning()]
        text = "\n".join([f"def f({', '.join(parameters)}):", *_indented([*lines, *body])])
        return ast.unparse(ast.parse(text.replace(_RESULT, self._result(body)))) + "\n"

    def _result(self, body):
        """Most of the variables that a statement starts with, which it may have changed, and one more."""
        changed = [re.sub(r"^[ (]*(np\.[a-z_.]+\(+)?", "", line) for line in body]
        names = [name for name in self.assignable if any(re.match(rf"{re.escape(name)}\W", line) for line in changed)]
        names = [name for name in names if self.random.random() < 0.9] + [self.random.choice(self.assignable[4:])]
        return f"{{{', '.join(f'{name!r}: {name}' for name in dict.fromkeys([*names, *self._collections()]))}}}"

    def _collections(self):
        return [*self.items, *[TOTAL] * (self.summand is not None)]

    def _declare(self, name, is_assignable=True):
        value = self.value(name)
        self.variables.append(name)
        self.assignable += [name] * (is_assignable and not is_list(value))
        self.indices += [name] * (type(value) is int and name != TOTAL or name == "n")
        if is_list(value):
            self.items[name] = value[0]

    def _run(self, text):
        """Carry a statement out on the samples."""
        before = [type_of(self.value(name)) for name in self.assignable]
        saved = [dict(sample) for sample in self.samples]
        boxed = {name: self.values(name) for name in self.assignable if not name.isidentifier()}
        try:
            code = compile(text, "<sample>", "exec")
            for sample in self.samples:
                exec(code, sample)
            if before != [type_of(self.value(name)) for name in self.assignable]:
                raise Misfit
        except Exception:
            self.samples[:] = saved
            for name, values in boxed.items():
                for sample, value in zip(self.samples, values, strict=True):
                    exec(f"{name} = old", sample, {"old": value})
            raise Misfit from None
        return text

    def _define(self, name, template, declared=None):
        line = attempt(lambda: self._run(f"{name} = {self.fill(template, 1)}"), tries=50)
        for each in declared or [name]:
            self._declare(each)
        return line

    def _prologue(self):
        chance = self.random.random
        lines = [self._define("a", "{$array|$view|$name.copy()|$name * 1}")]
        if chance() < 0.5:
            lines.append(self._define("b", "{$array|$view|a.copy()|a[::-1]|np.zeros_like(a)|a}"))
        if chance() < 0.4:
            lines.append(self._define("t", "{$scalar|$name[$element]|0.5} * 1.0"))
        if chance() < 0.4:
            lines.append(self._define("k", "{0|1|int($int)}"))
        if chance() < 0.25:
            lines.append(self._define("items", "{list|list|list|deque}([{$array * 1|$name * 1|$scalar * 1.0}])"))
            if chance() < 0.3:
                lines[-1] = "items = []"
        if chance() < 0.12:
            template, place = self.random.choice(
                [("SimpleNamespace(u=$array)", "box.u"), ("dict(u=$array)", "box['u']")]
            )
            lines.append(self._define("box", template, [place]))
        if chance() < 0.3:
            self.summand = self.value(self.fill("$name.sum()", 0))
            lines.append(self._run(f"{TOTAL} = {self.random.choice(['0', '0.0', '0.1', '200'])}"))
            self._declare(TOTAL, is_assignable=False)
        return lines

    def _block(self, outline):
        """Variables that a block defines are not used after it."""
        scopes = self.variables, self.assignable, self.indices
        lengths = list(map(len, scopes))
        lines = []
        for kind, *blocks in outline:
            lines += getattr(self, f"_write_{kind}")(*blocks)
        for scope, length in zip(scopes, lengths, strict=True):
            del scope[length:]
        return lines or ["pass"]

    def _from(self, templates, depth=2):
        def statement(template):
            text = self.fill(template, self.random.randint(1, depth))
            if (self.loops or self.is_recursive) and text.count(" = ") == 1 and "\n" not in text:
                text = self._bounded(text)
            return self._run(text)

        def from_one_template():
            template = self.random.choice(templates)
            return attempt(lambda: statement(template), tries=3)

        return attempt(from_one_template, tries=100).splitlines()

    def _bounded(self, assignment):
        """An array or an int that changes in a loop must not grow without end."""
        name, text = assignment.split(" = ")
        if name in self.assignable and type(self.value(name)) is int and "*" in text:
            return f"{name} = ({text}) % 7"
        if name not in self.assignable or not is_array(self.value(name)):
            return assignment
        if [np.shape(value) for value in self.values(text)] == [value.shape for value in self.values(name)]:
            return assignment
        return f"{name} = ({text})[{', '.join([':7'] * self.value(name).ndim)}]"

    def _condition(self):
        text = attempt(lambda: self._checked(self.fill("$test", self.random.randint(1, 2))), tries=100)
        return text.removeprefix("bool")

    def _checked(self, text):
        self.values(text)
        return text

    def _write_write(self):
        return self._from(grammar.WRITES)

    def _write_assign(self):
        return self._from(grammar.ASSIGNMENTS)

    def _write_define(self):
        name = next(self.names)
        line = self._define(name, "{$view|$view|$array|$array|$scalar * 1.0}")
        use = self.random.choice([self._write_write, self._write_assign])
        return [line, *use()]

    def _write_collect(self):
        if self.summand is not None and (not self.items or self.random.random() < 0.5):
            change = self.random.choice(_CHANGES_OF_TOTAL)
            return [attempt(lambda: self._run(change.format(TOTAL, self.like(self.summand, 2))), tries=100)]
        return self._from(grammar.LIST_CHANGES) if self.items else self._write_assign()

    def _untried(self, templates, subject=None):
        """Lines that are not run on the samples."""
        return attempt(lambda: self.fill(self.random.choice(templates), 1, subject), tries=100).splitlines()

    def _write_effect(self):
        return self._untried(self.effects)

    def _write_hazard(self):
        return self._from(grammar.HAZARDS, 1) if self.random.random() < 0.7 else self._untried(grammar.RAISES)

    def _write_jump(self):
        jump = self.random.choice(["break", "continue", "break", None]) if self.loops else None
        return [jump or self.returning()]

    def _write_exit(self, before):
        return [f"if {self._condition()}:", *_indented(self._block([*before, ("jump",)]))]

    def _write_if(self, *arms):
        lines = []
        for k, arm in enumerate(arms):
            head = "else" if k and k == len(arms) - 1 else f"{'elif' if k else 'if'} {self._condition()}"
            lines += [f"{head}:", *_indented(self._block(arm))]
        return lines

    def _write_match(self, *arms):
        head = attempt(lambda: self._checked(self.fill("int($int) % 3", 1)), tries=100)
        cases = []
        for pattern, arm in zip(["0", self.random.choice(["1 | 2", "2", "_"])], arms, strict=False):
            cases += [f"case {pattern}:", *_indented(self._block(arm))]
        return [f"match {head}:", *_indented(cases)]

    def _write_optional(self, body):
        """A variable that is None, or unbound, until some path gives it a value."""
        name, start = next(self.names), self.random.choice(["{} = None", "{} = None", "pass"])
        head = self.random.choice([f"if {self._condition()}:", "for _ in range(n % 3):"])
        definition = self._define(name, "{$array|$view|$scalar * 1.0}")
        use = self._block(body)
        for scope in (self.variables, self.assignable):
            scope.remove(name)
        guarded = use if start == "pass" else [f"if {name} is not None:", *_indented(use)]
        return [start.format(name), head, f"    {definition}", *guarded]

    def _with_one_more(self, outline, part):
        place = self.random.randint(0, len(outline))
        return [*outline[:place], part, *outline[place:]]

    def _write_try(self, body, *clauses):
        """The last clause may be a `finally`, and the last of several others an `else`."""
        has_finally = self.random.random() < 0.35
        has_else = len(clauses) - has_finally > 1 and self.random.random() < 0.5
        heads = [None] * (len(clauses) - has_else - has_finally) + ["else:"] * has_else + ["finally:"] * has_finally
        lines = ["try:", *_indented(self._block(self._with_one_more(body, ("hazard",))))]
        for head, clause in zip(heads, clauses, strict=True):
            endings = [[]] * 5 + [[("jump",)], [("exit", [])]] + [[("raise_again",)]] * (2 * (head is None))
            lines += [head] if head else self._handler_head()
            lines += _indented(self._block([*clause, *self.random.choice(endings)]))
        return lines

    def _handler_head(self):
        name = next(self.names)
        return [line.replace("$0", name) for line in self._untried(grammar.HANDLERS)]

    def _write_raise_again(self):
        return self._untried(grammar.RAISES_AGAIN)

    def _write_with(self, body):
        (managers,) = self._untried(grammar.MANAGERS)
        return [f"with {managers}:", *_indented(self._block(self._with_one_more(body, ("hazard",))))]

    def _write_for(self, body, otherwise=None):
        first, second = next(self.names), next(self.names)
        is_long = self.allows_long_loop and not self.loops and self.random.random() < 0.35

        def head():
            template = self.random.choice(grammar.LONG_LOOPS if is_long else grammar.LOOPS)
            text = self.fill(template, 1).replace("$0", first).replace("$1", second)
            self._run(f"{text}\n    break\nelse:\n    raise LookupError")
            return text

        text = attempt(head, tries=100)
        return self._loop([text], [first, second][: 1 + (f" {second} " in text)], body, otherwise)

    def _write_while(self, body, otherwise=None):
        trips, limit = next(self.names), self.random.choice([2, 3, 5])
        start, step = self._run(f"{trips} = 0"), f"    {trips} += 1"
        if self.random.random() < 0.3:
            head = [start, "while True:", step, f"    if {trips} > {limit} or {self._condition()}:", "        break"]
        else:
            head = [start, f"while {trips} < {limit} and {self._condition()}:", step]
        return self._loop(head, [trips], body, otherwise)

    def _loop(self, head, targets, body, otherwise):
        self.loops += 1
        lines = [*head, *_indented(self._block([("targets", targets), *body]))]
        self.loops -= 1
        return lines if otherwise is None else [*lines, "else:", *_indented(self._block(otherwise))]

    def _write_targets(self, names):
        for name in names:
            self._declare(name, is_assignable=False)
        return []

    def _write_call(self, body):
        """A closure that takes an array, may rebind outer variables, and gives a new value for one of them."""
        name, array, target = next(self.names), next(self.names), self._target()
        argument = self._argument(array)
        return [*self._closure(name, [array], target, body), f"{target} = {name}({argument})"]

    def _write_recursion(self, before, after):
        """A closure that calls itself, or two that call each other. An int bounds the depth, and data may end it."""
        first, second, array, depth = itertools.islice(self.names, 4)
        target, lists = self._target(), [name for name in self.items if self.random.random() < 0.5]
        start = attempt(lambda: self._checked(self.fill("{n|int($int)} % 4", 1)), tries=100)
        call = f"{target} = {first}({', '.join([self._argument(array), start, *lists])})"
        self._run(f"{depth} = 2")
        parameters, ending = [array, depth, *lists], ("base_case", array, depth)

        def descent(callee):
            part = ("descent", callee, parameters, target)
            return self.random.choice([*[[part]] * 4, [part, part], [("if", [part])], [("try", [part], [])]])

        if self.random.random() < 0.3:
            bodies = {first: [ending, *before, *descent(second)], second: [ending, *descent(first), *after]}
        else:
            bodies = {first: [ending, *before, *descent(first), *after]}
        with self._changed(is_recursive=True, allows_long_loop=False):
            return [*(line for f, body in bodies.items() for line in self._closure(f, parameters, target, body)), call]

    def _write_base_case(self, array, depth):
        other = self.random.choice(["", f" or len({array}) < 2", f" or {self._condition()}"])
        return [f"if {depth} <= 0{other}:", f"    {self.returning()}"]

    def _write_descent(self, callee, parameters, target):
        """The result goes to the outer variable, or to a new one."""
        array, depth, *lists = parameters
        (smaller,) = self._untried(grammar.DESCENTS, array)
        if self.random.random() < 0.6:
            self._run(f"{(name := next(self.names))} = {target}")
            self._declare(target := name)
        return [f"{target} = {callee}({', '.join([smaller, f'{depth} - 1', *lists])})"]

    def _target(self):
        return self.variable(lambda value: is_scalar(value) or is_array(value), self.assignable)

    def _argument(self, parameter):
        """An array, which the samples now have under this name."""
        line = attempt(lambda: self._run(f"{parameter} = {self.fill('{$view|$array}', 1)}"), tries=100)
        return line.split(" = ", 1)[1]

    def _closure(self, name, parameters, target, body):
        """A function whose results have the type of `target`."""
        outer = [x for x in [*self.assignable, *self._collections()] if x.isidentifier() and x not in parameters]
        model = self.value(target)
        cut = f"[{', '.join([':7'] * model.ndim)}]" if (self.loops or self.is_recursive) and is_array(model) else ""

        def returning():
            return f"return {attempt(lambda: self._checked(self.like(model, 1)), tries=100)}{cut}"

        with self._changed(returning=returning, allows_long_loop=self.allows_long_loop and not self.loops, loops=0):
            lines = self._block([("targets", [x for x in parameters if x not in self.items]), *body, ("return",)])
        return [f"def {name}({', '.join(parameters)}):", *_indented([f"nonlocal {', '.join(outer)}", *lines])]

    @contextlib.contextmanager
    def _changed(self, **settings):
        kept = {name: getattr(self, name) for name in settings}
        vars(self).update(settings)
        yield
        vars(self).update(kept)

    def _write_return(self):
        return [self.returning()]
