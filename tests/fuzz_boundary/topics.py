"""What a world may hold. Every piece is Python source, so that a failing run prints as a script.

A function `f(x, y, k)` is put together from a topic's `statements` and `results`. It is called as `f(a, b, k)`, and
the topic's `changes` happen between the calls.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Topic:
    setup: str
    results: list[str]
    statements: list[str]
    changes: list[str]
    weight: int = 2  # how often it is chosen
    can_be_saved: bool = False  # it reads nothing but its arguments


def each(template, *values):
    return [template.format(value) for value in values]


ARRAYS = [
    "grid[:3, :3].copy()",
    "-grid[3:, 3:]",
    "grid[:3, :3]",
    "grid[::2, ::2]",
    "grid[1:4, 1:4].T",
    "grid[::-2, ::-2]",
    "grid[:2, :3].copy()",
    "np.asfortranarray(grid[3:, :3])",
    "grid[:3, 3:].astype(np.float32)",
    "grid.reshape(-1)[4:13].reshape(3, 3)",
    "np.broadcast_to(grid[0, :3], (3, 3))",
    "np.lib.stride_tricks.sliding_window_view(grid[5, :5], 3, writeable=True)",
]
ARGUMENT_CHANGES = [
    *each("a = {}", *ARRAYS),
    *each("b = {}", *ARRAYS[:6], "a", "a.T", "a[::-1]"),
    *each("k = {}", 0, 1, 2, 0.5, -0.0, True, "np.float32(1.5)", "np.int64(2)", "np.uint8(1)"),
    *["a = -a"] * 6,
    *["grid *= -1", "grid += 0.25", "a, b = b, a"] * 2,
]

GLOBALS = Topic(
    """
scale, count, last, table, options = 2, 0, None, np.arange(3.0), {"gain": 1.5}
history, seen = [], {1}
def helper(v, by=2, *, plus=0): return v * by + plus
def counter():
    n = 0
    def step(by=1):
        nonlocal n
        n += by
        return n
    return step
tick = counter()
""",
    results=[
        *each("x * {}", "scale", "table", "options.get('bias', 1)", "len(history)", "tick()", "count", "(2 in seen)"),
        *("helper(x)", "abs(x)", "table", "table[1:]", "history", "options", "last", "sum(options.values()) + k"),
        "[x * value for value in options.values()]",
        "list(options)",
    ],
    statements=[
        *each("last = {}", "x", "x[0]", "x + 1", "[x, k]"),
        *each("history.append({})", "x", "x.sum()", "k", "table"),
        *("count += 1", "table[1] += x[0, 0]", "table[:] = x[0]", "options['bias'] = k", "options.pop('bias', 0)"),
        *("tick(2)", "history.clear()", "seen.add(2)", "print(count, len(history), scale)"),
    ],
    changes=[
        *each("scale = {}", 3, 2.0, "True", "np.float32(2)", "np.ones(3)", "None"),
        *each("table = {}", "np.ones(3, int)", "grid[0, :3]", "a[0]", "[1, 2, 3]"),
        *("table[0] += 1", "options['bias'] = 3", "options.pop('bias', 0)", "options['gain'] = options.pop('gain')"),
        *("history.append(1)", "history = []", "seen ^= {2}", "tick()", "tick = counter()", "count = 7", "del scale"),
        *("abs = np.square", "del abs", "helper = lambda v: -v", "helper.__defaults__ = (5,)"),
        *("helper.__kwdefaults__['plus'] = 1", "helper.__code__ = (lambda v, by, *, plus: v - by).__code__"),
    ],
)

INSTANCES = Topic(
    """
class Base:
    gain = 2
    def apply(self, v): return v * self.gain
    @property
    def double(self): return 2 * self.gain
    @functools.cached_property
    def lazy(self): return np.ones(3) * self.gain
class Thing(Base): pass
class Other(Base):
    gain = 7
    def __getattr__(self, name):
        if name != "extra": raise AttributeError(name)
        return 9
class Slotted:
    __slots__ = ("gain", "extra")
thing, twin, slotted, config = Thing(), Thing(), Slotted(), types.ModuleType("config")
""",
    results=[
        *each("x * getattr({}, 'extra', 1)", "thing", "Thing", "slotted", "config", "twin", "type(thing)"),
        *each("x * hasattr({}, 'extra')", "thing", "Base", "slotted", "config"),
        *each("x * {}", "thing.gain", "thing.double", "thing.lazy", "twin.gain", "isinstance(thing, Thing)"),
        *each("x * {}", "(thing is twin)", "bool(thing)", "callable(thing)", "len(vars(thing))", "(thing == twin)"),
        *("thing.apply(x)", "thing", "Thing()", "thing.apply", "Thing().apply(x)", "type(thing).__name__"),
    ],
    statements=[
        *each("thing.extra = {}", "k", "x[0]", "x.sum()"),
        *("thing.gain += 1", "twin.gain = 5", "Base.gain = 3", "slotted.extra = k", "config.extra = 4"),
        "if hasattr(thing, 'extra'):\n    del thing.extra",
    ],
    changes=[
        *each("{}.extra = 3", "thing", "Thing", "Base", "slotted", "config"),
        *each("del {}.extra", "thing", "Base", "slotted", "config"),
        *each("{}.gain = 4", "thing", "Thing", "Base"),
        *each("{}.apply = lambda *args: -args[-1]", "thing", "Thing", "Base"),
        *each("Thing.{}", "gain = property(lambda self: 6)", "__bool__ = lambda self: False", "__bases__ = (Other,)"),
        *each("Thing.{}", "__call__ = print", "__eq__ = lambda self, other: True", "__getattr__ = Other.__getattr__"),
        *each("Base.{}", "__len__ = lambda self: 0", "__init__ = lambda self: setattr(self, 'gain', 8)"),
        *("thing = Other()", "thing = Thing()", "twin = thing", "thing.__class__ = Other", "del thing.lazy"),
    ],
)

CALLABLES = Topic(
    """
knots = np.arange(4.0)
fn, window, pick, average = special.softmax, np.hanning, operator.itemgetter(0), statistics.mean
curve, poly = interpolate.CubicSpline(knots, knots**2), np.poly1d([1.0, 2.0])
part, holder = functools.partial(np.multiply, 2), types.SimpleNamespace(fn=np.sin)
""",
    results=[
        *("fn(x)", "fn(x[0])", "x * window(3)", "pick(x)", "x * average([1, 2, 9])", "part(x)", "holder.fn(x)"),
        *("x * curve(1.5)", "x * curve.integrate(0, 3)", "x * curve.c[0, 0]", "x * poly(2.0)", "poly(x)"),
        *("x * poly.deriv()(1.0)", "x * fn(knots)[1]", "[fn(row) for row in x]", "poly", "knots[:3] * x"),
    ],
    statements=["x[0] = fn(x[0])", "x *= window(3)", "print(average([1, 2, 9]))", "knots[0] -= 1"],
    changes=[
        *each("fn = {}", "special.log_softmax", "special.expit", "special.erf", "np.tanh", "np.cumsum", "np.flip"),
        *each("window = {}", "np.hamming", "np.blackman", "np.ones", "np.bartlett"),
        *each("pick = operator.{}", "itemgetter(1)", "attrgetter('T')", "methodcaller('sum')", "methodcaller('max')"),
        *each("average = {}", "statistics.median", "max", "math.fsum", "np.mean"),
        *each("curve = interpolate.{}", "CubicSpline(knots, -knots)", "PchipInterpolator(knots, knots**3)"),
        *each(
            "poly = np.{}", "poly1d([3.0, 0.0, 1.0])", "polynomial.Polynomial([1, 5])", "polynomial.Chebyshev([1, 5])"
        ),
        *each("part = {}", "functools.partial(np.add, 2)", "functools.partial(np.add, knots[:3])", "knots[:3].dot"),
        *each(
            "holder.fn = {}", "np.cos", "special.softmax", "special.log_softmax", "np.add.reduce", "np.maximum.reduce"
        ),
        *("curve.c[0] += 1", "curve.c *= 2", "poly[0] = 7", "knots *= 2", "part.keywords['dtype'] = np.float32"),
    ],
    weight=4,
)

VALUES = Topic(
    """
when = datetime.datetime(2020, 1, 1, 12, tzinfo=datetime.UTC)
amount, key, pattern, kind = decimal.Decimal("1.0"), (1, 0.0), re.compile("a+"), np.dtype("float32")
span, path, raw = range(3), pathlib.PurePath("a/b"), bytearray(b"12")
""",
    results=[
        *each("x * {}", "when.hour", "len(str(amount))", "float(amount / 3)", "key[0]", "math.copysign(1, key[1])"),
        *each("x * {}", "len(pattern.findall('aAba'))", "span.stop", "len(path.parts)", "len(raw)"),
        *("x.astype(kind)", "key", "when", "raw", "f'{amount} {key} {span}'"),
    ],
    statements=["print(when, amount, key)", "print(span, path)", "count += key[0]"],
    changes=[
        "when = when.astimezone(datetime.timezone(datetime.timedelta(hours=2)))",
        *each("amount = {}", "decimal.Decimal('1.000')", "fractions.Fraction(1)", 1),
        *each("key = {}", (True, 0.0), (1.0, -0.0), (1, -0.0), [1, 0.0]),
        *each("pattern = re.compile({})", "'a'", "'a+', re.I"),
        *each("span = {}", "range(0)", "range(5, 5)", "slice(2)"),
        *("kind = np.dtype('int8')", "kind = float", "path /= 'c'", "raw[0] = 3", "raw.append(1)"),
    ],
)

CACHES = Topic(
    """
gain, made, rng = 2, [], np.random.default_rng(0)
@functools.cache
def squares(n): return np.arange(n) ** 2.0
@functools.lru_cache(maxsize=1)
def scaled(n): return gain * n
@functools.cache
def noise(shape): return rng.random(shape)
@functools.cache
def logged(n):
    made.append(n)
    return [n]
scratch = functools.cache(np.zeros)
""",
    results=[
        *each("x * {}", "squares(3)", "squares(len(x)).sum()", "scaled(1)", "scaled(k)", "scaled(len(x))"),
        *each("x * {}", "noise(x.shape)", "noise(3)", "scratch(x.shape)", "logged(1)[-1]", "len(logged(len(x)))"),
        *("squares(3)", "scratch(3)", "logged(2)"),
    ],
    statements=["scratch(x.shape)[0] += 1", "scratch(3)[:] += x[0]", "logged(1).append(4)", "noise(2)", "scaled(2)"],
    changes=[
        *each("{}.cache_clear()", "squares", "scaled", "noise", "logged", "scratch"),
        *("gain += 1", "squares(3)[0] = 5", "scratch(3)[1] = 2", "scaled(9)", "logged(1).append(3)"),
        *("a = grid[:2, :3].copy()", "a = grid[:4, :3].copy()", "a = grid[:5, :3].copy()"),
    ],
)

DRAWS = Topic(
    "rng, other, legacy = np.random.default_rng(0), np.random.default_rng(1), np.random.RandomState(2)",
    results=[
        *each(
            "x + {}", "rng.normal()", "other.random(x.shape)", "np.random.rand()", "random.random()", "legacy.rand()"
        ),
        *("rng.permutation(x)", "rng.choice(x[0], 2)", "x[np.random.choice(range(len(x)))]", "rng"),
        *("np.random.default_rng(3).random(3)", "np.random.default_rng(3)", "nn.functional.dropout(x)"),
    ],
    statements=["rng.shuffle(x)", "rng.random()", "other.integers(5)", "np.random.seed(1)", "x[0] = rng.random(3)"],
    changes=[
        *("rng = np.random.default_rng(5)", "other = rng", "rng.random()", "rng = legacy", "ts.seed(3)"),
        *("np.random.seed(4)", "random.seed(4)", "other = np.random.Generator(rng.bit_generator)"),
    ],
)

MEMORY = Topic(
    "",
    results=[
        *("x", "x.T", "x[1]", "x[:, ::-1]", "x.ravel()", "x.reshape(-1)", "x.T.ravel()", "x.diagonal()", "y[int(k)]"),
        *("x + 1", "x + y", "x.T * 2", "x.copy()", "np.copy(x)", "np.zeros_like(x)", "x.astype(np.float32)", "x @ y.T"),
        *("np.asfortranarray(x)", "np.ascontiguousarray(x)", "np.asarray(x, float)", "np.array(x, order='F')"),
        *("x.sum(axis=0)", "np.concatenate([x, y])", "np.where(x > 0, x, y)", "x[x > 0]", "x[[1, 0]]", "np.sort(x)"),
        *("x.ravel('K')", "x.flatten('A')", "np.broadcast_to(x[0], (2, 3))", "x is y", "list(x)", "np.split(x, [1])"),
        *("x if x.sum() < y.sum() else y", "x[0] if y[0, 0] > 0 else x[:, 1]", "x[0] if y[1, 1] > 0 else y[0] * 2"),
        *("x[np.argmax(x[:, 0])]", "max(x, key=lambda row: row[1])", "((z := x * 2), z[0], z.T)"),
    ],
    statements=[
        *("x[0] = y[1]", "x += y", "x[1:] = x[:-1]", "x[int(k), 1] = 9", "x[x > 1] = 0", "y[:, 0] *= 2", "x.T[0] += 1"),
        *("x.ravel()[1] = 5", "x.reshape(-1)[2] = 6", "np.add(x, y, out=x)", "x.sort()", "x, y = y, x", "x = x[::-1]"),
        *("x = x + 1", "x = x.T", "x[[0, 0, 1]] += 1", "np.fill_diagonal(x, k)", "print(x[0, 0] > 0, x.shape)"),
        "for i in range(len(x)):\n    x[i] += 1",
        "for row in x:\n    if row[1] > 0.3:\n        return row",
    ],
    changes=ARGUMENT_CHANGES,
    weight=5,
    can_be_saved=True,
)

# `on_print` stands for another thread: it runs in the middle of a call, and writes where the function never looks.
WORKERS = Topic(
    """
board, stamp = np.zeros((4, 3)), 1
def on_print(): board[3] = stamp
""",
    results=["None", "board[:2].sum()", "board[0]"],
    statements=each("board[{}\nprint('working')", "0] = x[0]", "int(k)] += 1", ":2, 1] = x[0, 0]", "[0, 2]] = k"),
    changes=["stamp += 1", "stamp += 1; board = np.asfortranarray(board)", "stamp += 1; board = np.ones((8, 3))[::2]"],
    weight=1,
)

# Host calls that read what the function has written, and change what it goes on to read.
HOST = Topic(
    """
class Keeper:
    stop, rate, calls = False, 0.5, 0
    def update(self, size):
        self.calls += 1
        self.stop, self.rate = self.calls % 3 == 0, self.rate * 0.5 + float(size > 0)
keeper, weights, notes, settings = Keeper(), np.zeros(3), [], {"gain": 2.0}
def note(): notes.append((count, keeper.rate, settings["gain"], weights.tolist(), a.tolist(), len(notes)))
def nudge(): weights[1] += 1; a[0, 2] = weights[0]
def bump():
    global count
    count += 10
    settings["gain"] += 1
def fail(size):
    bump()
    if size > 0.3: raise KeyError("too large")
def replace():
    global weights
    weights = weights + 1
hook = note
""",
    results=[
        *each("x * {}", "keeper.rate", "settings['gain']", "count", "weights", "keeper.calls", "1"),
        *("weights", "keeper.stop", "x + ts.host_call(lambda: weights + count, returns=ts.InputSpec([3], 'float64'))"),
    ],
    statements=[
        *each("{}\nts.host_call(hook)", "count += 1", "weights[0] += x[0, 0]", "x[1] *= 2", "keeper.rate *= 3", "pass"),
        *each("ts.host_call({})", "note", "nudge", "bump", "keeper.update, x.sum()", "fail, x[0, 1]", "np.random.rand"),
        *each("ts.host_call(hook)\n{}", "count += 1", "weights[:] += x[0]", "settings['gain'] *= 2", "notes.append(k)"),
        "for _ in range(40):\n    x[0] += keeper.rate\n    ts.host_call(keeper.update, x[0, 0])\n"
        "    if keeper.stop: break",
        "try:\n    ts.host_call(fail, y[0, 1])\nexcept KeyError as error:\n    print(error, count)",
        "print(np.random.randint(9))\nts.host_call(lambda: print(count, np.random.randint(9)))",
    ],
    changes=[
        *each("hook = {}", "nudge", "bump", "note", "replace", "nudge", "bump", "lambda: keeper.update(1)"),
        *("keeper = Keeper()", "keeper.rate = 3.0", "weights = np.ones(3)", "weights = grid[5, :3]", "count = 7"),
        *("notes.clear()", "settings['gain'] = 0.5", "a = -a", "a = grid[::2, ::2]"),
    ],
    weight=4,
)

_NARROW = ["np.uint8(250)", "np.uint8(100)", "np.int8(-100)", "np.float32(0.25)", "np.float16(300)", "np.True_"]
SCALARS = Topic(
    "k = np.uint8(250)",
    results=[
        *("int(min(k, 200) + 100)", "max(k, 0) * 2", "max(0.5, k) / 3", "k + 100", "-k", "k // 3", "sum([k, k])"),
        *(
            "(k if x[1, 1] > 0 else 200) + 100",
            "(k or 7) * 100",
            "int(k) > float(2**53)",
            "k",
            "x * k",
            "np.isscalar(k)",
        ),
        *("float(1e9 + 0.25 + (k if x[1, 1] > 0 else 0.001) - 1e9)", "type(k).__name__", "isinstance(k, float)"),
        *("int(min(float('inf'), k))", "sorted([k, 200])[0] + 100", "f'{k}'", "x.astype(np.float32) * k"),
    ],
    statements=[*each("k = {}", "k + k", 200, 0.125, "min(k, 120)", "x[0, 0]", "int(k)"), "k += 100", "print(k)"],
    changes=each("k = {}", *_NARROW, 3, 2.5, True, "np.int64(2**53 + 1)", "np.array(3, np.uint8)", "np.uint64(5)"),
    can_be_saved=True,
)

RESULTS = Topic(
    """
Pair = collections.namedtuple("Pair", "first second")
@dataclasses.dataclass
class Box:
    item: object
shared = [np.zeros(2)]
""",
    results=[
        *("[1, 2]", "{'a': [x]}", "np.zeros(2)", "np.arange(3)[1:]", "Pair(x, [k])", "Box(x * 2)", "Box([])", "{1, 2}"),
        *("{'a': x * 2}.values()", "{'a': x * 2}.items()", "functools.partial(np.add, x * 2)", "lambda by: x * by"),
        *("np.poly1d([1.0, 2.0])", "bytearray(2)", "collections.deque([x])", "types.SimpleNamespace(a=x + 1)"),
        *("[[]] * 2", "[x * 2] * 2", "shared", "shared[0]", "shared[:]", "copy.copy(Box(x))", "copy.deepcopy(shared)"),
        *(
            "(x * 2).dot",
            "slice(int(x[0, 0]), None)",
            "ValueError(x + 1)",
            "collections.Counter('aab')",
            "np.hanning(3)",
        ),
        *("collections.ChainMap({'a': x + 1})", "types.MappingProxyType({'a': x + 1})", "ts.to_tensor([1.0])"),
    ],
    statements=["shared[0] += 1", "shared.append(x * 2)", "shared[0] = x[0]"],
    changes=["scribble(r)", "scribble(r)", "r = r(np.ones(3))", "shared = [r]", "scribble(shared)"],
)

TENSORS = Topic(
    """
weight, bias, layer = ts.Parameter(np.eye(3) + 0.5), ts.Parameter(np.ones(3)), nn.Linear(3, 3).astype(float)
optimizer = ts.optim.Momentum(0.125, parameters=[weight, bias])
""",
    results=[
        *("x @ weight + bias", "(x @ weight).sum()", "layer(x)", "weight", "weight[0]", "bias.detach() * bias"),
        *("((h := x @ weight), (h * h).sum())", "((h := bias * 3), h[1:], h @ h)", "bias.grad", "(bias * 2, x * 2)"),
        "bias * 2 if x[1, 1] > 0 else weight[0]",
    ],
    statements=[
        *("(x @ weight * bias).sum().backward()", "optimizer.step()", "optimizer.clear_grad()", "x = x * bias"),
        "with ts.no_grad():\n    bias[0] += 1",
    ],
    changes=[
        *["backward(r)"] * 3,
        *("r = ts.grad(r[-1] + r[0].sum(), [r[0]])", "r[0].register_hook(lambda g: g * 2); backward(r)"),
        *("bias.stop_gradient = not bias.stop_gradient", "bias.register_hook(lambda g: -g)", "optimizer.step()"),
        *(
            "optimizer.clear_grad()",
            "optimizer.set_lr(0.5)",
            "bias = ts.Parameter(np.arange(3.0))",
            "bias = np.ones(3)",
        ),
        *("layer.bias = None", "layer.weight = weight", "bias = weight[1]", "bias.grad = np.ones(3)"),
    ],
)

MODELS = Topic(
    """
class Model(nn.Layer):
    def __init__(self):
        self.linear, self.dropout, self.totals = nn.Linear(3, 3).astype(float), nn.Dropout(0.5), np.zeros(4)
        self.head = self.totals[:2]
    def forward(self, x):
        self.totals[1:] += x[0]
        return self.dropout(self.linear(x))
    def read(self): return self.head.copy()
def closed_over(layer):
    function = lambda x: layer(x) * 2
    function.train, function.eval, function.parameters = layer.train, layer.eval, layer.parameters
    return function
ROWS = [ts.InputSpec([None, 3], "float64")]
model = Model()
""",
    results=["model(x)", "model(x).sum()", "model.read()", "model(x) * model.read()[1]"],
    statements=["model(y)", "model(x).sum().backward()"],
    changes=[
        *["model = reloaded(Model(), {'forward': ROWS, 'read': []})"] * 2,
        "model = reloaded(closed_over(nn.Dropout(0.5)), ROWS)",
        *("model.eval()", "model.train()", "r = model(a)", "r = model(a), model.read()", "backward(r)"),
    ],
    weight=1,
)

TOPICS = {name.lower(): value for name, value in globals().items() if isinstance(value, Topic)}

# Smooth in `v`, and with no state, so that finite differences of plain NumPy say what the gradient is.
TERMS = [
    *(
        "v @ v",
        "np.sin(v).sum()",
        "(v @ v).item()",
        "math.prod(v.tolist())",
        "float(v[0]) * v[1]",
        "special.softmax(v)[0]",
    ),
    *each("np.random.default_rng(0).{} @ np.arange(3.0)", "permutation(v)", "choice(v, 3)", "normal(v, 2)"),
    *each("np.random.default_rng(0).{} @ np.arange(3.0)", "multivariate_normal(v, np.eye(3))", "uniform(v, v + 1)"),
    *("v.sum() if isinstance(v, np.ndarray) else 0.0", "v[0] * np.isscalar(v[0])", "copy.deepcopy(v) @ v"),
    *("np.where(v > 0, np.sqrt(v), 0).sum()", "np.log(v)[v > 0].sum()", "np.array(v.tolist()) @ v"),
    "v @ ts.host_call(np.sin, v, returns=ts.InputSpec([3], 'float64'))",
]
POINTS = ["[0.3, 0.7, 1.2]", "[-0.6, 1.5, 0.2]", "[2.0, -1.0, -0.4]"]
