"""Fills the grammar's holes. Each expression is tried on sample values, which tell its type and whether it is valid."""

import re
from collections import deque

import numpy as np

from fuzz import grammar

_CHOICE = re.compile(r"\{([^{}]*\|[^{}]*)\}")
_HOLE = re.compile(r"\$([a-z_]+)")
_LARGEST = 100  # elements, on the samples; a product of three sizes is more
_TRIES = 5


class Misfit(Exception):
    """What was drawn is not valid here."""


def type_of(value):
    """What must be the same on all paths. Sizes need not be."""
    return type(value), getattr(value, "dtype", None), getattr(value, "ndim", None)


def is_array(value):
    return isinstance(value, np.ndarray) and value.ndim > 0


def is_scalar(value):
    return isinstance(value, int | float | complex | np.generic | np.ndarray) and not np.ndim(value)


def is_list(value):
    return isinstance(value, list | deque)


def is_int(value):
    return type(value) in (int, np.int64) and abs(value) < 12


def attempt(make, tries=_TRIES):
    for _ in range(tries):
        try:
            return make()
        except Misfit:
            continue
    raise Misfit


class Expressions:
    def __init__(self, random, samples, dtypes):
        """`samples` are namespaces, with different sizes, in which the function is run as it is written."""
        self.random, self.samples, self.dtypes = random, samples, dtypes
        self.variables = []  # those in scope, which may be such as `box.u`
        self.assignable = []  # those that keep their type throughout
        self.indices = []  # the small ints among them
        self.items = {}  # for each list, a value like its items

    def values(self, text):
        try:
            code = compile(text, "<sample>", "eval")
            return [eval(code, sample) for sample in self.samples]
        except Exception:
            raise Misfit from None

    def value(self, text):
        return self.values(text)[0]

    def fill(self, template, depth, subject=None):
        while (chosen := _CHOICE.sub(lambda found: self.random.choice(found[1].split("|")), template)) != template:
            template = chosen
        inherited = subject

        def hole(found):
            nonlocal subject
            name = found[1]
            if name in grammar.MACROS:
                text = self.fill(self.random.choice(grammar.MACROS[name]), min(depth, name != "part"), subject)
            else:
                text = getattr(self, f"_{name}")(depth, subject)
            if subject is inherited is None and name in _SUBJECTS:
                subject = text
            return text

        return _HOLE.sub(hole, template)

    def variable(self, accepts, among=None):
        """Mostly one of the latest."""
        names = self.variables if among is None else among
        for name in sorted(names, key=lambda name: self.random.random() * (2 + names.index(name) ** 0.5))[::-1]:
            if all(accepts(self._held(name, sample)) for sample in self.samples):
                return name
        raise Misfit

    def _held(self, name, sample):
        return sample[name] if name in sample else eval(name, sample)

    def _drawn(self, templates, depth, accepts, leaf):
        def composite(template):
            text = f"({self.fill(template, depth - 1)})"
            if not all(accepts(value) and self._is_allowed(value) for value in self.values(text)):
                raise Misfit
            return text

        def from_one_template():
            template = self.random.choice(templates)
            return attempt(lambda: composite(template), tries=2)

        if depth > 0 and self.random.random() < 0.75:
            try:
                return attempt(from_one_template, tries=3)
            except Misfit:
                pass
        return leaf()

    def _is_allowed(self, value):
        if not isinstance(value, np.ndarray | np.generic):
            return type(value) is not complex
        return value.size <= _LARGEST and value.ndim <= 3 and (value.dtype.kind in "biu" or value.dtype in self.dtypes)

    def _array_that(self, depth, accepts, templates=None):
        templates = templates or (grammar.ARRAYS if self.random.random() < 0.8 else grammar.RARER_ARRAYS)
        fits = lambda value: is_array(value) and accepts(value)  # noqa: E731
        return self._drawn(templates, depth, fits, lambda: self.variable(fits))

    def _variable_or(self, accepts, constants, among=None):
        try:
            return self.variable(accepts, among) if self.random.random() < 0.75 else self.fill(constants, 0)
        except Misfit:
            return self.fill(constants, 0)

    def like(self, model, depth, is_fresh=False):
        """An expression with the type of the value `model`."""
        if is_array(model):
            text = self._array_that(depth, lambda value: value.ndim == model.ndim)
        else:
            text = self._int(depth, None) if type(model) is int else self._scalar(depth, None)
        if type_of(self.value(text)) == type_of(model) and not (is_fresh and isinstance(model, np.ndarray)):
            return text
        if self.value(f"np.iscomplexobj({text})") and not np.iscomplexobj(model):
            text = f"abs({text})"
        if isinstance(model, np.ndarray):
            return f"{text}.astype('{model.dtype}')" if model.ndim else f"np.array({text}, '{model.dtype}')"
        return f"np.{model.dtype}({text})" if isinstance(model, np.generic) else f"{type(model).__name__}({text})"

    # The holes. Each takes the depth that is left, and the subject.

    def _array(self, depth, _):
        return self._array_that(depth, lambda value: True)

    def _vector(self, depth, _):
        return self._array_that(depth, lambda value: value.ndim == 1)

    def _matrix(self, depth, _):
        return self._array_that(depth, lambda value: value.ndim == 2)

    def _floats(self, depth, _):
        return self._array_that(depth, lambda value: value.dtype.kind == "f")

    def _integers(self, depth, _):
        try:
            return self._array_that(depth, lambda value: value.dtype.kind in "iu")
        except Misfit:
            return self.fill("{np.arange(len($name))|np.argsort($name, kind='stable')|($mask * 3)}", 0)

    def _mask(self, depth, _):
        return self.fill("($array $comparison $fit)", depth - 1)

    def _name(self, depth, _):
        return self.variable(is_array)

    def _place_name(self, depth, _):
        return self.variable(is_array, [name for name in self.variables if name in self.assignable])

    def _view(self, depth, _):
        return self._array_that(max(depth, 1), lambda value: True, grammar.VIEWS)

    def _place(self, depth, _):
        return self._view(1, None) if depth >= 0 and self.random.random() < 0.25 else self.variable(is_array)

    def _scalar(self, depth, _):
        leaf = "{0.5|2|(-1.5)|0.25|1|0|3|1.0|0.0|0.3|True|$name[$element]|$name.sum()}"
        return self._drawn(grammar.SCALARS, depth, is_scalar, lambda: self._variable_or(is_scalar, leaf))

    _typed = _scalar

    def _int(self, depth, _):
        leaf = lambda: self._variable_or(is_scalar, "{0|1|2|(-1)|3}", self.indices)  # noqa: E731
        return self._drawn(grammar.INTS, depth - self.random.randrange(2), is_int, leaf)

    def _test(self, depth, _):
        template = self.random.choice(grammar.TESTS if depth >= 0 else grammar.TESTS[:7])
        text = attempt(lambda: self.fill(template, depth - 1))
        is_always_bool = type(self.value(text)) is bool and not re.search(" and | or | < .* <= ", text)
        return f"({text})" if is_always_bool else f"bool({text})"

    def _fit(self, depth, subject):
        shapes = [np.shape(value) for value in self.values(subject)]

        def array():
            text = self._array(depth, None)
            found = [value.shape for value in self.values(text)]
            for a, b in zip(found, shapes, strict=True):
                if len(a) > len(b) or any(n not in (1, m) for n, m in zip(a[::-1], b[::-1], strict=False)):
                    raise Misfit
            return text

        if not shapes[0] or self.random.random() < 0.25:
            return self._scalar(depth, None)
        try:
            return attempt(array, tries=3)
        except Misfit:
            return self.fill("{$it[::-1]|np.sin($it)|($it * $scalar)|$it[:1]|$scalar}", 0, subject)

    def _like(self, depth, subject):
        return self.like(self.value(subject), depth)

    def _it(self, depth, subject):
        return subject

    def _dtype(self, depth, _):
        return f"np.{self.random.choice(self.dtypes)}"

    def _list(self, depth, _):
        return self.variable(is_list)

    def _item(self, depth, subject):
        """A write to an array in a list of run-time length is refused, so few items are shared."""
        return self.like(self.items[subject], depth, is_fresh=self.random.random() < 0.9)

    def _variable(self, depth, _):
        return self.variable(lambda value: not is_list(value), self.assignable)

    def _number(self, depth, _):
        return self.variable(lambda value: is_scalar(value) and type(value) is not int, self.assignable)

    def _counter(self, depth, _):
        return self.variable(lambda value: type(value) is int, self.assignable)

    def _twin(self, depth, subject):
        wanted = type_of(self.value(subject))
        return self.variable(lambda value: type_of(value) == wanted, [n for n in self.variables if n != subject])

    def _swap(self, depth, _):
        one = self._variable(depth, None)
        other = self._twin(depth, one)
        if other not in self.assignable:
            raise Misfit
        return f"{one}, {other} = {other}, {one}"


_SUBJECTS = {
    *("array", "vector", "matrix", "floats", "integers", "name", "view", "place", "place_name", "part"),
    *("list", "typed", "variable"),
}
