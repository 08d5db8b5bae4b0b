"""Writes random functions of nested branches and loops, with aliases, views, writes, lists and run-time sizes."""

import random

VECTORS, MATRICES, NUMBERS = ["a", "b", "c"], ["m", "w"], ["s", "t"]
HEADER = """import numpy as np


def generated(x, y, grid, n):
    a, b, c, m, w = x * 1.0, y, x - y, grid * 0.5, grid
    s, t, k, kept = 0.0, x[0], 1, [x * 2.0]
"""


class Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.indices = []

    def function(self):
        lines = [f"    {line}" for line in self.block(0, in_loop=False, length=self.random.randint(3, 7))]
        return HEADER + "\n".join([*lines, f"    {self.returning()}", ""])

    def pick(self, *options):
        chosen = self.random.choice(options)
        return chosen() if callable(chosen) else chosen

    def returning(self):
        return f"return {self.pick(*VECTORS)} + 0, {self.vector(1)} + 0, m + 0, s + t, k, np.stack(kept)"

    def index(self):
        return self.pick("0", "2", "-1", "k % 5", "int(n)", *(f"{i} % 5" for i in self.indices))

    def number(self, depth):
        if depth <= 0:
            return self.pick(*NUMBERS, "0.3", lambda: f"{self.pick(*VECTORS)}[{self.index()}]")
        return self.pick(
            lambda: self.number(0),
            lambda: f"np.sin({self.number(depth - 1)} * {self.number(0)})",
            lambda: f"{self.vector(depth - 1)}.{self.pick('sum', 'mean', 'max', 'min')}()",
            lambda: f"{self.vector(depth - 1)}[:{self.index()}].sum()",
            lambda: f"np.tanh({self.vector(0)} @ {self.vector(depth - 1)})",
            lambda: f"{self.pick(*MATRICES)}[{self.index()}, {self.index()}]",
            lambda: "(lambda v: v[v > 0.1].sum())(" + self.vector(depth - 1) + ")",
            lambda: f"({self.number(0)} if {self.test()} else {self.number(depth - 1)})",
        )

    def vector(self, depth):
        if depth <= 0:
            return self.pick(*VECTORS)
        inner, matrix = lambda: self.vector(depth - 1), self.pick(*MATRICES)
        return self.pick(
            inner,
            lambda: f"np.{self.pick('sin', 'tanh', 'cos')}({inner()})",
            lambda: f"(0.5 * {inner()} {self.pick('+', '-')} 0.4 * {inner()})",
            lambda: f"np.tanh({inner()} * {self.number(depth - 1)})",
            lambda: f"{inner()}[::-1]",
            lambda: f"np.cumsum({inner()} * 0.3)",
            lambda: f"np.tanh({matrix}{self.pick('', '.T')} @ {inner()})",
            lambda: f"{matrix}.mean(axis={self.pick(0, 1)})",
            lambda: f"({matrix}[{self.pick('', ':, ')}{self.index()}] + 0)",
            lambda: f"np.where({inner()} > 0.1, {inner()}, {self.number(0)})",
            lambda: f"np.concatenate([{inner()}[2:], {inner()}[:2]])",
            lambda: f"({inner()}[[3, 0, 0, 4, 1]])",
            lambda: f"(kept[{self.pick('-1', '0', 'k % len(kept)')}] * 0.9)",
        )

    def test(self):
        return self.pick(
            lambda: f"{self.number(0)} > 0.1234", lambda: f"{self.vector(0)}.sum() < 0.0567", "k % 2", "n > 1"
        )

    def simple(self):
        one, other, matrix = *self.random.sample(VECTORS, 2), self.pick(*MATRICES)
        return self.pick(
            lambda: f"{one} = 0.9 * {self.vector(2)}",
            lambda: f"{one} = {other}",
            lambda: f"{one}, {other} = {other}, {one}",
            lambda: f"{one} {self.pick('+=', '-=', '*=')} np.sin({self.vector(1)})",
            lambda: f"{one}[:] = {self.vector(1)}",
            lambda: f"{one}[{self.index()}] {self.pick('=', '+=')} {self.number(1)}",
            lambda: f"{one}[1:] {self.pick('=', '-=')} {self.vector(1)}[:-1]",
            lambda: f"{one}[1:-1] = 0.5 * ({one}[2:] + {self.pick(*VECTORS)}[:-2])",
            lambda: f"{one}[{self.index()}:] *= 0.7",
            lambda: f"{one}[{other} > 0.2] = {self.number(0)}",
            lambda: f"np.add.at({one}, [1, 1, 3], {other}[:3] * 0.2)",
            lambda: f"{matrix}[{self.pick('', ':, ')}{self.index()}] {self.pick('=', '+=')} {self.vector(1)}",
            lambda: f"{matrix}[1:, :-1] = 0.5 * ({matrix}[:-1, 1:] + {self.pick(*MATRICES)}.T[1:, 1:])",
            lambda: f"{matrix} = np.tanh({matrix} + np.outer({one}, {other}))",
            lambda: f"{matrix}[{self.index()}][{self.index()}] = {self.number(1)}",
            "m, w = w, m",
            lambda: f"{self.pick(*NUMBERS)} {self.pick('=', '+=')} {self.number(2)}",
            "k += 1",
            lambda: f"kept.append({self.vector(1)} * 1.0)",
            lambda: f"kept[k % len(kept)] = {self.vector(1)} * 1.0",
        )

    def block(self, depth, in_loop, length=None):
        return [line for _ in range(length or self.random.randint(1, 3)) for line in self.statement(depth, in_loop)]

    def nested(self, head, depth, in_loop, ending=()):
        return [head, *(f"    {line}" for line in [*self.block(depth + 1, in_loop), *ending])]

    def statement(self, depth, in_loop):
        roll = self.random.random()
        if depth >= 3 or roll < 0.6:
            return [self.simple()]
        if roll < 0.63:
            return ["if len(kept) > 1:", "    kept.pop()"]
        if roll < 0.82:
            jumps = [[], [], [self.returning()], *([["break"], ["continue"]] if in_loop else [])]
            lines = self.nested(f"if {self.test()}:", depth, in_loop, self.pick(*jumps))
            return lines + (self.nested("else:", depth, in_loop) if self.random.random() < 0.5 else [])
        index = f"i{depth}"
        self.indices.append(index)
        if roll < 0.94:
            lines = self.nested(f"for {index} in range({self.pick('n', 'n', '2', 'n, 0, -1')}):", depth, True)
        else:
            head, *body = self.nested(f"while {index} < 3 and ({self.test()}):", depth, True)
            lines = [f"{index} = 0", head, f"    {index} += 1", *body]
        self.indices.pop()
        return lines
