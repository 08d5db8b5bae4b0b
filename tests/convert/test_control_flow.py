"""Branches, loops and jumps on run-time values."""

import contextlib
import gc
import itertools
import sys

import numpy as np

import tostatic as ts
from differential import matches, refused
from numpy_versions import needs_numpy


@matches
def test_while_else(x):
    k = 0
    while k < 4:
        if x[k] > 1:
            break
        k += 1
    else:
        x = x * 3
    return x, k


@matches
def test_break_in_the_else_of_an_inner_loop_leaves_the_outer_one(x):
    found = -1
    for i in range(4):
        for j in range(i):
            if x[j] > x[i]:
                break
        else:
            if i:
                found = i
                break
            continue
        x = x + 1
    return x, found


@matches
def test_return_from_three_loops(x):
    for i in range(40):
        for j in range(4):
            k = 0
            while k < j:
                if x[j] * x[k] * i > 20:
                    return x * i, j, k
                k += 1
    return x, -1, -1


@matches
def test_falling_off_the_end_gives_none(x):
    if x[0] > 0:
        return x * 2


@matches
def test_loop_variable_outlives_the_loop(x):
    for i in range(int(x[0] * 2)):  # noqa: B007
        pass
    return i


@matches
def test_assigning_to_the_loop_variable_does_not_change_the_trips(x):
    n, total = int(abs(x[1]) * 3), 0
    for i in range(n):
        i += 5
        n -= 1
        total += i
    return total, n


@matches
def test_name_bound_on_one_path(x):
    if x[0] > 0:
        y = x * 2
    return y


@matches
def test_name_deleted_on_one_path(x):
    y = x + 1
    if x[0] > 0:
        del y
    return y


@matches
def test_augmenting_a_name_that_may_be_unbound(x):
    if x[0] > 0:
        n = 1
    n += 1
    return n


@matches
def test_and_or_give_their_operands(x):
    a, b = np.maximum(x[0], 0), x[1]
    return a and b, a or b, not a


@matches
def test_chain_evaluates_its_middle_once_and_stops_early(x):
    def loud(k):
        print("read", k)
        return x[k]

    return bool(loud(0) < loud(1) < loud(2) < loud(3))


@matches(gradients=False)
def test_operands_are_evaluated_from_left_to_right(x):
    def bump():
        x[0] += 1
        return x[0]

    y = np.zeros(8)
    y[int(abs(bump()))] = bump()
    return x[0] + bump() * x[0], y, dict(a=bump(), b=bump())


@matches
def test_walrus_in_a_loop_test_and_a_comprehension(x):
    while (size := np.abs(x).sum()) > 1:
        x = x / 2
    sums = [size := size + v for v in x]
    return size, sums


@matches
def test_walrus_behind_a_short_circuit(x):
    y = x[3]
    if x[0] > 0 and (y := x[1] * 2) > 0:
        y = y + 1
    return y


@matches
def test_match_with_guards_and_alternatives(x):
    match int(x[0] * 2), x[1] > 0:
        case (0 | 1, _) if x[2] > 0:
            return x
        case (-1, flag):
            return x * flag
        case (n, _) if n > 3:
            return x * n
    return -x


@matches
def test_match_on_containers(x):
    match {"kind": "pair", "items": [x, x * 2, x * 3], "extra": 1}:
        case {"kind": "pair", "items": [first, *rest], **others} if first[0] > 0:
            return rest[0] * others["extra"]
        case {"items": [*_, np.ndarray() as last]}:
            return last


@matches
def test_match_true_is_identity_not_equality(x):
    match x[0] > 0:
        case True:
            return 1
        case False:
            return 2
    return 3


@matches
def test_string_chosen_by_data(x):
    mode = "up" if x[0] > 0 else "down"
    if mode == "up":
        x = x + 1
    return x, mode.upper(), len(mode), {"up": 1, "down": 2}[mode]


@matches
def test_state_machine_on_strings(x):
    state, steps = "start", 0
    while state != "done":
        if state == "start":
            state = "shrink" if x[0] > 0 else "done"
        elif np.abs(x).max() < 0.2:
            state = "done"
        else:
            x = x / 2
        steps += 1
    return x, steps


@matches
def test_function_chosen_by_data(x):
    act = np.tanh if x[0] > 0 else (lambda v: v * x[1])
    return act(x)


@matches
def test_none_until_the_first_hit(x):
    best = None
    for i in range(int(abs(x[2]) * 2)):
        if x[i] > 0 and (best is None or x[i] > best[1]):
            best = i, x[i]
    return best


@matches
def test_python_test_turns_into_a_run_time_one(x):
    error, n = 1.0, 0
    while error > 0.01:
        x = np.cos(x) / 2
        error, n = np.abs(x - 0.4502).max(), n + 1
    return x, n


@matches
def test_sum_that_starts_as_zero(x):
    total = 0
    for k in range(100):
        total += x * k
    return total


@matches
def test_endless_counter_with_break(x):
    for k in itertools.count(1):
        if abs(x[0]) * k > 7:
            break
    return k


@matches
def test_product_of_ranges(x):
    total = x[0] * 0
    for i, j in itertools.product(range(4), repeat=2):
        if x[i] > x[j]:
            total += x[i] * j
    return total


@matches
def test_rows_are_read_as_the_loop_reaches_them(x):
    y = np.tile(x, 12)
    for i, v in enumerate(y[:-1]):
        y[i + 1] += v / 2
    return y


@matches
def test_finally_runs_on_every_jump(x):
    log = []
    for k in range(4):
        try:
            if x[k] < -1:
                continue
            if x[k] > 1:
                break
        finally:
            log.append(k)
    return log


@matches
def test_return_value_is_fixed_before_finally(x):
    y = x[0]
    try:
        if y > 0:
            return y
    finally:
        y = y * 100
    return y


@matches
def test_error_known_while_tracing_is_caught(x):
    try:
        y = {"a": x}["b"]
    except KeyError:
        y = x * 2
    else:
        y = x * 3
    return y


@matches
def test_else_of_try_is_skipped_by_a_return(x):
    try:
        if x[0] > 0:
            return x
    except KeyError:
        pass
    else:
        print("else")
    return -x


@matches
def test_own_raise_caught_by_own_handler(x):
    try:
        if x[0] > 0:
            raise ValueError("positive")
    except ValueError:
        return x * 0
    return x


@matches
def test_index_error_caught(x):
    try:
        return x[int(x[0] * 3)]
    except LookupError:
        return x[0]


@matches
def test_singular_matrix_caught(x):
    try:
        return np.linalg.cholesky(np.diag(x))
    except np.linalg.LinAlgError:
        return np.diag(x)


@matches
def test_error_suppressed(x):
    y = 0.0
    with contextlib.suppress(ZeroDivisionError):
        y = 1 / int(x[0])
    return y


@matches
def test_error_swallowed_by_a_generator_context(x):
    @contextlib.contextmanager
    def quiet():
        try:  # noqa: SIM105
            yield
        except IndexError:
            pass

    y = x[0]
    with quiet():
        y = x[int(x[0] * 3)]
    return y


def test_a_refusal_closes_the_generator_of_a_context(jit, monkeypatch):
    @contextlib.contextmanager
    def doubled(x):
        try:
            yield x * 2
        finally:
            x[0] = 0

    def fn(x):
        def items():
            with doubled(x) as y:
                yield iter(open(y))  # noqa: SIM115

        return next(items())

    ignored = []
    monkeypatch.setattr(sys, "unraisablehook", ignored.append)
    refused(ts.UnsupportedError)(fn)(jit)
    gc.collect()
    assert not ignored


@matches
def test_return_in_finally_swallows_an_error(x):
    y = x[0]
    try:
        y = x[int(x[0] * 3)]
    finally:
        return y  # noqa: B012


@matches
def test_unbound_name_caught(x):
    if x[0] > 0:
        y = x
    try:
        return y
    except NameError:
        return -x


@refused(ts.RunTimeValueError)
def test_bare_except_does_not_hide_a_refusal(x):
    try:
        return x * len(str(x[0]).split("."))
    except:  # noqa: E722
        return x * 0


@matches
def test_error_in_a_branch_is_raised_only_there(x):
    if x[0] > 1:
        return x + np.ones(3)
    if x[0] < -0.4:
        return {}["missing"]
    return x


@matches
def test_error_in_a_loop_that_makes_no_trip(x):
    for _ in range(int(x[0])):
        x = x.nothing
    return x


@matches
def test_unused_lookup_still_raises(x):
    x[int(x[0] * 3)]
    return x


@matches
def test_lookup_is_not_lifted_out_of_a_loop_that_makes_no_trip(x):
    k, total = int(x[0] * 3), x[0] * 0
    for _ in range(4 - k):
        total = total + x[k]
    return total


@needs_numpy("2.2", "an empty array is false")
@matches
def test_truth_of_an_array_is_ambiguous(x):
    return 1 if x[x > 2.7] else 0


@matches
def test_range_with_a_run_time_step(x):
    return list(range(int(x[1] * 3), int(x[2] * 4), int(x[0] * 2)))


@matches
def test_context_manager_of_the_user(x):
    log = []

    @contextlib.contextmanager
    def noted(name):
        log.append(name)
        yield 2.0
        log.append("left")

    with noted("a") as scale, np.errstate(divide="ignore"):
        x = x * scale if x[0] > 0 else x
    return x, log
