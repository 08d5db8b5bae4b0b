"""State and behaviour that lie where conversion cannot see them: what is reproduced, and what is refused."""

import collections
import dataclasses
import enum
import functools
import io
import itertools
import math

import numpy as np
import scipy.integrate
import scipy.ndimage
import scipy.sparse
import scipy.stats

import tostatic as ts
from differential import X, matches, outcome, refused, refused_scenario, scenario


@scenario
def test_host_call_reads_outer_state_written_before(jit):
    state = {"k": 1.0}
    arr = np.zeros(2)

    def show():
        print(state, arr)

    @jit
    def f(x):
        state["k"] = x[0]
        arr[0] = x[1]
        ts.host_call(show)

    yield f(X), f(-X)


@scenario
def test_outer_object_is_printed_after_a_write(jit):
    @dataclasses.dataclass
    class C:
        v: float = 1.0

    c = C()

    @jit
    def f(x):
        c.v = float(x[0])
        print(c)

    yield f(X), f(-X)


@scenario
def test_outer_list_is_shown_after_an_append(jit):
    log = []

    @jit
    def f(x):
        log.append(float(x[0]))
        print(log)
        ts.host_call(print, log)

    yield f(X), f(-X)


@scenario
def test_program_and_host_append_to_one_list(jit):
    log = []

    @jit
    def f(x):
        log.append(1)
        ts.host_call(log.append, 2)
        log.append(3)

    yield f(X), log


@refused_scenario(ts.UnsupportedError)
def test_errstate_raise_around_the_call(jit):
    f = jit(lambda x: 1 / x)
    f(X)
    with np.errstate(divide="raise"):
        yield outcome(f, X * 0)


@scenario
def test_cached_array_is_written(jit):
    @functools.lru_cache
    def table(n):
        return np.arange(n) * 1.0

    @jit
    def f(x):
        t = table(4)
        t += 1
        return x * t

    yield f(X), f(X)


@scenario
def test_cache_is_asked_by_keyword(jit):
    @functools.lru_cache
    def table(n):
        print("once")
        return np.arange(n) * 1.0

    f = jit(lambda x: x * table(n=4))
    yield f(X), f(X)


@scenario
def test_generator_is_made_on_the_first_call(jit):
    class M:
        rng = None

        def f(self, x):
            if self.rng is None:
                self.rng = np.random.default_rng(0)
            return x + self.rng.random()

    m = M()
    f = jit(m.f)
    yield f(X), f(X), f(X)


@refused_scenario(ts.UnsupportedError)
def test_scipy_draws(jit):
    np.random.seed(0)
    f = jit(lambda x: x + scipy.stats.norm.rvs(size=4))
    yield f(X), f(X)


@refused_scenario(ts.UnsupportedError)
def test_frozen_distribution(jit):
    f = jit(lambda x, d: d.logpdf(x))
    yield f(X, scipy.stats.norm(0, 1)), f(X, scipy.stats.norm(1, 2))


@refused_scenario(ts.UnsupportedError)
def test_sparse_matrix_changes(jit):
    A = scipy.sparse.eye(4).tocsr()
    f = jit(lambda x: A @ x)
    yield f(X)
    A.data[:] = 2
    yield f(X)


@refused_scenario(ts.UnsupportedError)
def test_scipy_writes_to_an_argument(jit):
    @jit
    def f(x):
        out = np.zeros(4)
        scipy.ndimage.uniform_filter1d(x, 2, output=out)
        return out

    yield f(X)


@refused_scenario(ts.UnsupportedError)
def test_scipy_calls_back(jit):
    k = [1.0]
    f = jit(lambda x: x * scipy.integrate.quad(lambda t: t * k[0], 0, 1)[0])
    yield f(X)
    k[0] = 2.0
    yield f(X)


@refused_scenario(ts.UnsupportedError)
def test_metaclass(jit):
    class Meta(type):
        scale = 2

        def __call__(cls, *a):
            print("made")
            return super().__call__(*a)

    class A(metaclass=Meta):
        pass

    f = jit(lambda x: (A(), x * A.scale)[1])
    yield f(X), f(X)
    Meta.scale = 3
    yield f(X)


@refused_scenario(ts.UnsupportedError)
def test_named_tuple_with_its_own_new(jit):
    k = [2]

    class P(collections.namedtuple("P", "a")):
        def __new__(cls, a):
            return super().__new__(cls, a * k[0])

    f = jit(lambda x: P(x).a)
    yield f(X)
    k[0] = 3
    yield f(X)


@scenario
def test_attribute_of_an_enum_member(jit):
    class E(enum.Enum):
        A = 1

        def __init__(self, v):
            self.w = 1.0

    f = jit(lambda x: x * E.A.w)
    yield f(X)
    E.A.w = 2.0
    yield f(X)


@scenario
def test_key_with_its_own_hash(jit):
    @dataclasses.dataclass(unsafe_hash=True)
    class K:
        v: int

    key = K(1)
    f = jit(lambda x: x * {K(1): 1, K(2): 2}[key])
    yield f(X)
    key.v = 2
    yield f(X)


@scenario
def test_search_among_outer_objects(jit):
    @dataclasses.dataclass
    class K:
        v: int

    ks = [K(1)]
    f = jit(lambda x: x * (K(1) in ks) + ks.count(K(1)) + ([K(1)] == ks))
    yield f(X)
    ks[0].v = 2
    yield f(X)


@refused_scenario(ts.UnsupportedError)
def test_callable_object_is_given_to_a_library(jit):
    class F:
        k = 1

        def __call__(self, v):
            return v * self.k

        def __len__(self):
            return self.k

        def __float__(self):
            return float(self.k)

    o = F()
    f = jit(lambda x: x * next(itertools.starmap(o, [(2,)])) + math.sqrt(o))
    yield f(X)
    o.k = 4
    yield f(X)


@refused_scenario(ts.UnsupportedError)
def test_object_as_an_index(jit):
    class Place:
        k = 1

        def __index__(self):
            return self.k

    o = Place()
    f = jit(lambda x: (x[o], [1, 2, 3][o], len(range(o))))
    yield f(X)
    o.k = 2
    yield f(X)


@scenario
def test_returned_bytearray_is_fresh(jit):
    f = jit(lambda x: bytearray(2))
    f(X)[0] = 1
    yield f(X)[0]


@refused(ts.UnsupportedError)
def test_bytearray_written_in_a_branch(x):
    b = bytearray(2)
    if x[0] > 0:
        b[0] = 1
    return b[0]


@refused(ts.UnsupportedError)
def test_array_of_strings_written_in_a_branch(x):
    b = np.array(["a", "b"])
    if x[0] > 0:
        b[0] = "c"
    return str(b[0])


@refused(ts.UnsupportedError)
def test_text_buffer_written_in_a_branch(x):
    s = io.StringIO()
    if x[0] > 0:
        s.write("a")
    return s.getvalue()


@matches
def test_function_attribute_written_in_a_branch(x):
    def g():
        pass

    g.n = 0
    if x[0] > 0:
        g.n += 1
    return g.n


@refused(ts.UnsupportedError)
def test_library_containers_written_in_a_branch(x):
    u = collections.UserList([1])
    c = collections.ChainMap({"a": 1})
    if x[0] > 0:
        u.append(2)
        c["a"] = 2
    return len(u), c["a"]


@refused(ts.RunTimeValueError)
def test_dict_reordered_in_a_branch(x):
    d = collections.OrderedDict(a=1, b=2)
    if x[0] > 0:
        d.move_to_end("a")
    return next(iter(d))


@refused(ts.UnsupportedError)
def test_cycle_advanced_in_a_branch(x):
    c = itertools.cycle([1, 2, 3])
    if x[0] > 0:
        next(c)
    return next(c)


@refused(ts.UnsupportedError)
def test_generator_is_sent_to_in_a_branch(x):
    def acc():
        t = 0
        while True:
            t += yield t

    g = acc()
    next(g)
    if x[0] > 0:
        g.send(1)
    return g.send(1)


@refused(ts.UnsupportedError)
def test_iterator_advanced_by_a_library_in_a_branch(x):
    c = itertools.cycle([1, 2, 3])
    if x[0] > 0:
        list(itertools.islice(c, 2))
    return next(c)


@refused(ts.UnsupportedError)
def test_shape_is_assigned(x):
    y = x.copy()
    y.shape = (2, 2)
    return y


@refused(ts.UnsupportedError)
def test_array_is_made_read_only(x):
    y = x.copy()
    y.setflags(write=False)
    y[0] = 1
    return y


@refused(ts.UnsupportedError)
def test_shares_memory(x):
    return np.shares_memory(x, x[1:]), np.may_share_memory(x, x * 1)


@refused(ts.UnsupportedError)
def test_id_of_an_array_chosen_by_data(x):
    a = x * 1
    b = a if x[0] > 0 else x * 2
    return id(a) == id(b)


@matches
def test_nan_is_found_by_identity(x):
    v = np.sqrt(x[0] * -1)
    items = [v]
    return v in items, items == items, items.count(v), (v, 1) == (v, 1)


@matches(gradients=False)
def test_error_of_int_is_caught(x):
    try:
        return int(np.sqrt(x[0]))
    except ValueError:
        return -1


@matches(gradients=False)
def test_error_of_math_is_caught(x):
    try:
        return math.exp(x[0] * 1000) + math.sqrt(x[0])
    except (OverflowError, ValueError):
        return -1.0


@matches
def test_exception_group(x):
    try:
        raise ExceptionGroup("a", [KeyError()])
    except* KeyError:
        x = x * 2
    return x
