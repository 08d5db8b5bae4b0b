"""`try` and `with` round errors of the running program."""

import contextlib
import functools
import logging
import sys

import numpy as np
import pytest

import tostatic as ts
from differential import X, matches, outcome, refused, refused_scenario, scenario

POSITIONS = [(X, np.int64(i)) for i in (0, 1, 3, 4, -9)]
PAIRS = [(X, np.int64(i), np.int64(j)) for i, j in [(0, 1), (7, 1), (1, 7), (2, 0), (1, 0)]]


class Diverged(ArithmeticError):
    def __init__(self, step, value):
        super().__init__(f"diverged at step {step}")
        self.value = value


class Stop(BaseException):
    pass


def message_of(fn, *args):
    try:
        return fn(*args)
    except ts.ConversionError:
        raise
    except Exception as error:
        return type(error).__name__, str(error), repr(error.__cause__)


@matches(calls=PAIRS)
def test_a_handler_sees_the_variables_as_they_were(x, i, j):
    n, y = 0, x.sum()
    try:
        y = x[i]
        n = 1
        y = y * x[j]
        n = 2
    except IndexError:
        y = y * y + n
    return y, n


@matches(calls=POSITIONS)
def test_a_variable_may_change_its_rank_in_the_body(x, i):
    try:
        x = x[i]
    except IndexError:
        x = x.mean()
    return x


@matches(calls=PAIRS)
def test_clauses_choose_by_class_and_else_is_outside(x, i, j):
    try:
        try:
            y = float(x[i]) / int(j)
        except ZeroDivisionError:
            return -1.0 * x[0]
        except (KeyError, IndexError):
            return -2.0 * x[0]
        else:
            y = y + x[j]
    except LookupError:
        return -3.0 * x[0]
    return y


@matches(calls=[(X, np.array(places)) for places in ([0, 9, 2, 1, 3], [0, 1, 7, 7, 7], [5, 5, 5, 5, 0])])
def test_jumps_out_of_handlers(x, places):
    total, missed, k = 0.0, 0, 0
    while k < 50:
        k += 1
        try:
            value = x[places[k % 5]]
            if value < 0:
                raise ValueError("negative")
        except IndexError:
            missed += 1
            if missed > 20:
                break
            continue
        except ValueError:
            total = total * 0.5
        else:
            total = total + value
        finally:
            total = total + 0.25
    return total, missed


@matches(calls=[(X, np.int64(n)) for n in (0, 3, 60)])
def test_an_error_leaves_nested_loops_with_their_state(x, n):
    y, seen = np.zeros(4), []
    try:
        for i in range(n):
            for j in range(i + 1):
                y[j] += x[j] * i
            seen.append(y.sum())
    except IndexError:
        y *= 2
    return y, sum(seen), len(seen)


@matches(calls=POSITIONS)
def test_new_objects_are_seen_as_they_were(x, i):
    try:
        items, a = [x[0]], x * 2
        items.append(x[i])
        a[0] = 5
        items.append(x[i + 1])
        a[1] = 7
    except IndexError:
        return sum(items) * a
    return a + len(items)


@matches(calls=[X, -X, 10 * X])
def test_the_users_error_brings_its_fields(x):
    try:
        for step in range(40):
            x = x * 1.1
            if x[2] > 30:
                raise Diverged(step, x)
    except Diverged as error:
        print(error, error.args, isinstance(error, ArithmeticError))
        return error.value / 2
    return x


@matches(calls=[X, -X])
def test_a_class_outside_exception(x):
    try:
        try:
            if x[0] > 0:
                raise Stop
        except Exception:
            return x * 2
    except Stop:
        return x * 3
    return x


@matches(calls=[X, -X])
def test_an_exception_made_beforehand_is_the_one_caught(x):
    done = ValueError("done")
    try:
        if x[0] > 0:
            raise done
    except ValueError as error:
        return x * (error is done)
    return -x


@matches(calls=PAIRS)
def test_a_handler_reads_the_message_and_the_class(x, i, j):
    try:
        return x[i] * x.reshape(j + 3)[0]
    except Exception as error:
        print(f"{type(error).__name__}: {error} {error!r}", isinstance(error, LookupError), error.args[0])
        return x[0] * (2 if "bounds" in str(error) else 3)


@matches(calls=POSITIONS)
def test_a_capture_time_error_after_a_run_time_one(x, i):
    try:
        y = x[i]
        {}["key"]
    except KeyError:
        return y
    except IndexError:
        return x.sum()


@matches(calls=POSITIONS)
def test_a_return_in_finally_swallows(x, i):
    try:
        return x[i]
    finally:
        if i != 1:
            return x.sum()  # noqa: B012
        print("kept")


@matches(calls=POSITIONS)
def test_an_error_in_a_cleanup_cancels_the_return(x, i):
    y = x * 2
    try:
        try:
            return y[0]
        finally:
            y = y + x[i]
    except IndexError:
        y = -y
    return y[1]


@matches(calls=POSITIONS)
def test_suppress(x, i):
    y = x[0]
    with contextlib.suppress(IndexError):
        y = x[i] * 2
    return y


@contextlib.contextmanager
def reporting(name):
    print("enter", name)
    try:
        yield name.upper()
    except IndexError as error:
        print("swallowed", error)
    finally:
        print("leave", name)


@matches(calls=POSITIONS)
def test_a_generator_as_a_manager(x, i):
    y = x[0]
    with reporting("a") as first, reporting("b") as second:
        y = x[i] * len(first + second)
    return y


class Lenient:
    def __enter__(self):
        return self

    def __exit__(self, cls, error, traceback):
        print("exit", cls is None or cls.__name__, error)
        return cls is not None and issubclass(cls, LookupError)


@scenario
def test_a_manager_sees_and_may_swallow_the_error(jit):
    @jit
    def fn(x, i, j):
        with Lenient():
            x = x * x[i] * (1 / int(j))
        return x

    yield from (outcome(fn, *args) for args in PAIRS)


@scenario
def test_raising_again_and_chaining(jit):
    @jit
    def fn(x, i, j):
        try:
            return x[i] * (1 / int(j))
        except IndexError:
            print("again", sys.exc_info()[0].__name__)
            raise
        except ZeroDivisionError as error:
            raise ValueError(f"bad {j}") from error

    yield from (message_of(fn, *args) for args in PAIRS)


@scenario
def test_the_last_error_of_a_retry_loop(jit):
    @jit
    def factor(a, tries):
        last = None
        for k in range(tries):
            try:
                return np.linalg.cholesky(a + k * np.eye(2))
            except np.linalg.LinAlgError as error:
                last = error
        if last is not None:
            raise last

    yield from (message_of(factor, -2.5 * np.eye(2), np.int64(n)) for n in (0, 2, 9))


@scenario
def test_an_error_may_be_returned_or_stored(jit):
    state = {}

    @jit
    def fn(x, i):
        try:
            if x[i] < 0:
                raise ValueError(f"negative at {i}")
        except (IndexError, ValueError) as error:
            state["error"] = error
            return error

    yield from ((fn(*args), state) for args in POSITIONS)


@scenario
def test_errors_of_a_host_call(jit):
    def risky(x):
        if x < 0:
            raise Diverged(3, x)
        return {0.5: 1.0}[float(x)]

    @jit
    def fn(x, i):
        try:
            return ts.host_call(risky, x[i], returns=ts.InputSpec([], "float64"))
        except ArithmeticError as error:
            print(type(error).__name__, error)
            return x[2]

    yield from (outcome(fn, *args) for args in POSITIONS)


@scenario
def test_writes_to_an_argument_on_both_paths(jit):
    @jit
    def fn(out, places):
        for place in places:
            try:
                out[0] += 1
                out[place] += 10
            except IndexError:
                out[1] -= 1

    fn(out := np.zeros(5), np.arange(60) % 7)
    yield out


@refused(ts.UnsupportedError, given=(X, np.array(0)))
def test_an_attribute_that_only_the_real_error_has(x, i):
    try:
        return x[i]
    except IndexError as error:
        return error.errno


@refused(ts.UnsupportedError, given=(X, np.array(0)))
def test_a_handler_in_a_generator_that_is_run_item_by_item(x, i):
    def items():
        try:
            yield x[i]
        except IndexError:
            yield x[0]

    return next(items())


@refused_scenario(ts.UnsupportedError, step=1)
def test_a_cleanup_that_converts_only_without_an_error(jit):
    class Timer:
        def __enter__(self):
            pass

        def __exit__(self, cls, error, traceback):
            if error is not None:
                print(error.__cause__)

    @jit
    def fn(x, i):
        with Timer():
            return x[i]

    yield from (outcome(fn, X, np.int64(i)) for i in (0, 9))


def test_no_handler_takes_a_limit_of_the_program(jit):
    @jit
    def fn(n):
        try:
            return int(n) * int(n)
        except Exception:
            return 0

    with pytest.raises(OverflowError, match="64 bits"):
        fn(np.int64(2**40))


def test_a_handler_that_nothing_reaches_leaves_no_trace():
    def fn(x, i):
        try:
            return x[i]
        except KeyError:
            return "not an array"

    static = ts.to_static(fn)
    assert static(X, np.int64(1)) == X[1]
    assert "on_error" not in str(static.programs[0])


@refused(ts.UnsupportedError)
def test_a_generator_that_is_left_before_its_cleanup(x):
    def items():
        try:
            yield x[1]
        finally:
            x[0] = 0

    return next(items())


@matches(calls=POSITIONS)
def test_the_text_of_a_missing_key(x, i):
    try:
        return {0: x[0], 1: x[1]}[int(i)]
    except KeyError as error:
        print(error, repr(error))
        return x[2]


def test_a_handler_logs_and_annotates_the_error(jit, caplog):
    logger = logging.getLogger("handlers")

    def fn(x, i):
        try:
            return x[i]
        except IndexError as error:
            logger.exception("failed")
            error.add_note(f"at {i}")
            raise

    with pytest.raises(IndexError) as caught:
        jit(fn)(X, np.array(7))
    assert caught.value.__notes__ == ["at 7"]
    assert [record.exc_info[1] for record in caplog.records] == [caught.value]


def jittered_cholesky(covariance):
    try:
        return np.linalg.cholesky(covariance)
    except np.linalg.LinAlgError:
        jitter, tries = np.diag(covariance).mean() * 1e-4, 0
        while tries < 4:
            try:
                return np.linalg.cholesky(covariance + jitter * np.eye(len(covariance)))
            except np.linalg.LinAlgError:
                jitter *= 10
            finally:
                tries += 1
        raise np.linalg.LinAlgError("not positive definite, even with jitter") from None


def negative_log_likelihood(parameters):
    scale, length, noise = parameters
    t = np.linspace(0, 1, 8)
    y = np.sin(6 * t)
    factor = jittered_cholesky(scale * np.exp(-0.5 * ((t[:, None] - t) / length) ** 2) + noise * np.eye(8))
    weights = np.linalg.solve(factor.T, np.linalg.solve(factor, y))
    return 0.5 * y @ weights + np.log(np.diag(factor)).sum() + 4 * np.log(2 * np.pi)


def test_a_gaussian_process_with_a_jitter_retry(jit):
    static = jit(ts.value_and_grad(negative_log_likelihood))
    for parameters in np.array([[1.0, 0.4, 0.1], [1.0, 0.9, -0.003]]):
        value, gradient = static(parameters)
        steps = [[negative_log_likelihood(parameters + sign * h) for sign in (1, -1)] for h in 1e-7 * np.eye(3)]
        assert value == pytest.approx(negative_log_likelihood(parameters))
        assert gradient == pytest.approx([(up - down) / 2e-7 for up, down in steps], rel=1e-4)
    with pytest.raises(np.linalg.LinAlgError, match="even with jitter"):
        static(np.array([1.0, 0.9, -0.5]))


@matches(calls=POSITIONS)
def test_a_retry_whose_result_starts_as_none(x, i):
    factor = None
    for jitter in (0.0, 100.0):
        with contextlib.suppress(np.linalg.LinAlgError):
            factor = np.linalg.cholesky(np.diag(x) + (i + jitter) * np.eye(4))
            break
    return np.linalg.solve(factor, x)


@scenario
def test_the_gradient_of_a_retry_that_may_end_without_a_result(jit):
    def loss(x, i):
        for k in range(2):
            with contextlib.suppress(IndexError):
                return x[i - k] ** 2

    yield from (outcome(jit(ts.value_and_grad(loss)), *args) for args in POSITIONS)


@matches(calls=POSITIONS)
def test_a_return_after_an_arm_that_raises_in_two_ways(x, i):
    if i > 3:
        if x[0] > 0:
            raise KeyError("a")
        else:
            raise ValueError("b")
    return x * 2


@matches(calls=POSITIONS)
def test_the_classes_of_a_clause_are_looked_up_after_the_error(x, i):
    try:
        first = x[0]
    except not_installed.Error:  # noqa: F821
        first = 0.0
    caught, chosen = KeyError, IndexError if i > 0 else KeyError
    try:
        caught = IndexError
        return x[i] * first
    except chosen:
        return x[0]
    except caught:
        return x[1]


@matches(calls=PAIRS)
def test_the_exact_class_of_an_error(x, i, j):
    try:
        return x[i] * (1 / int(j))
    except Exception as error:
        print(type(error) is IndexError, type(error) is not LookupError, type(error) in (KeyError, ZeroDivisionError))
        match error:
            case LookupError():
                return x[0]
        return x[1]


@scenario
def test_a_list_collects_the_messages(jit):
    log = []

    @jit
    def fn(x, i):
        messages = []
        for k in range(i + 3):
            try:
                x[k]
            except IndexError as error:
                messages.append((k, str(error)))
                log.append(f"{k} → {error!r}")
        return messages

    yield from ((fn(*args), log) for args in POSITIONS)


@matches(calls=POSITIONS)
def test_an_exit_stack_that_swallows(x, i):
    y = x[0]
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.suppress(IndexError))
        y = x[i]
    return y


@matches(calls=POSITIONS)
def test_a_random_generator_that_a_path_has_made(x, i):
    other = np.random.default_rng(2)
    rng = np.random.default_rng(1) if i > 0 else other
    try:
        second = np.random.default_rng(3)
        y = rng.normal() + second.normal() + x[i]
    except IndexError:
        y = rng.random() * x[0]
    return y + second.random() + other.random(), rng is other


def counter():
    count = 0

    def advance():
        nonlocal count
        count += 1
        return count

    return advance


@pytest.mark.parametrize("make", [counter, lambda: functools.partial(next, iter([1, 2, 3])), lambda: [1, 2, 3].pop])
def test_state_that_a_handler_cannot_have_as_it_was(jit, make):
    def fn(x, i):
        try:
            advance = make()
            return x[i] + advance()
        except IndexError:
            return x[0] + advance()

    with pytest.raises(ts.JoinError, match="state of its own"):
        jit(fn)(X, np.array(9))


@refused(ts.JoinError)
def test_a_method_of_a_list_that_a_join_makes_anew(x):
    add = (items := []).append if x[0] > 0 else (items := [1]).append
    add(3)
    return items


class Records:
    def __init__(self, data):
        self.data, self.position = data, 0

    def __iter__(self):
        self.position = 0
        return self

    def __next__(self):
        if self.position == len(self.data) or self.data[self.position] < 0:
            raise StopIteration
        self.position += 1
        return self.data[self.position - 1]


class Doubled:
    def __init__(self, data):
        self.data = data

    def __getitem__(self, position):
        return 2 * self.data[position]


@matches
def test_an_error_of_the_program_ends_an_iteration(x):
    records = Records(x)
    first, second = next(records, -1.0), next(records, -2.0)
    return first, second, [k * value for k, value in enumerate(records)], sum(Doubled(x[x > 0]))


@refused_scenario(ts.UnsupportedError, step=1)
def test_a_generator_on_an_exit_stack_is_refused_only_by_an_error(jit):
    @jit
    def fn(x, i):
        with contextlib.ExitStack() as stack:
            stack.enter_context(announcing())
            return x[i]

    @contextlib.contextmanager
    def announcing():
        try:
            yield
        finally:
            print("left")

    yield from (outcome(fn, X, np.int64(i)) for i in (0, 9))


@refused_scenario(ts.UnsupportedError, step=1)
def test_a_none_that_numpy_cannot_take_is_refused_once_it_comes(jit):
    static = jit(lambda x, i: np.linalg.solve(np.diag(x) if i > 0 else None, x))
    yield from (outcome(static, X, np.int64(i)) for i in (1, 0))


@matches(calls=PAIRS)
def test_one_raise_with_different_contexts(x, i, j):
    def fail():
        raise RuntimeError("failed")

    try:
        try:
            return x[i] * (1 / int(j))
        except IndexError:
            fail()
        except ZeroDivisionError:
            fail()
    except RuntimeError:
        return x[0]


@pytest.mark.parametrize("has_cleanup", [False, True])
def test_an_error_inside_a_handler_has_the_handled_one_as_its_context(has_cleanup, backend):
    def fall_back(x, i):
        try:
            return x[i]
        except IndexError:
            x[0] = x[i - 1]
            return x[i - 2]

    def with_cleanup(x, i):
        try:
            return fall_back(x, i)
        finally:
            x[1] = 7

    def chain(fn, i):
        try:
            return fn(x := np.arange(3.0), np.int64(i)), x.tolist()
        except IndexError as error:
            return str(error), str(error.__context__), error.__context__.__context__, x.tolist()

    fn = with_cleanup if has_cleanup else fall_back
    static = ts.to_static(fn, backend=backend)
    assert [chain(static, i) for i in (0, 3, 9)] == [chain(fn, i) for i in (0, 3, 9)]
