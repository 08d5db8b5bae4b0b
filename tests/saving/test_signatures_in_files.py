"""A loaded program checks what the live one does, and is captured beforehand for what the live one would recapture."""

import numpy as np
import pytest

import tostatic as ts
from differential import X, assert_same_steps
from saving.editing import index_of, variant_of, write_index
from tostatic import nn

NUMBER = ts.InputSpec([], "float64")
ROWS = np.ones((2, 3), "float32")


def seeded(fn, *args):
    ts.seed(1)
    return fn(*args).numpy()


@pytest.mark.parametrize("inlined", [False, True])
def test_an_open_number_keeps_its_kind(inlined, reloaded):
    def scale(x, k, shift):
        return x * k + shift if np.isscalar(k) else x + 100

    def saved(fn):
        loaded = reloaded(fn, input_spec=[ts.InputSpec([4]), NUMBER, NUMBER])
        return ts.to_static(lambda *args: loaded(*args), backend="numpy") if inlined else loaded

    def steps(jit):
        run = jit(scale)
        for k in (2.0, np.float64(2), np.array(2.0)):
            for shift in (0.5, np.float64(0.5), np.array(0.5)):
                yield run(X.astype("float32"), k, shift)

    assert_same_steps(steps, saved)


def test_a_number_that_varied_may_come_as_numpys(reloaded):
    static, x = ts.to_static(lambda x, k: x * k, backend="numpy"), X.astype("float32")
    static(x, 2.0), static(x, 3.0)
    loaded = reloaded(static)
    assert (loaded(x, 4.0).dtype, loaded(x, np.float64(4)).dtype) == ("float32", "float64")


def test_a_python_number_is_converted_if_the_code_takes_none(reloaded):
    loaded = reloaded(lambda k: k.astype("float32"), input_spec=[NUMBER])
    assert loaded(2.0).dtype == "float32"


def test_a_guard_on_a_sign_is_saved(reloaded):
    static = ts.to_static(lambda n: 2**n, backend="numpy")
    static(2), static(3)
    loaded = reloaded(static)
    assert loaded(5) == 32
    with pytest.raises(ValueError, match="n is not negative"):
        loaded(-1)


def test_errors_that_numpy_is_asked_to_raise(reloaded):
    loaded = reloaded(lambda x: np.log(x), X)
    with np.errstate(invalid="raise"), pytest.raises(ValueError, match="floating-point errors do not raise"):
        loaded(X)


def test_a_guard_that_a_file_cannot_hold_refuses_the_save(path):
    with pytest.raises(ts.UnsupportedError, match="x.grad is None, which a saved program cannot check"):
        ts.save(lambda x: x * 2 if x.grad is None else x, path, [ts.to_tensor(X)])


def test_modes_reach_the_layers_that_a_function_calls(reloaded):
    model = nn.Sequential(nn.Linear(3, 40), nn.Dropout(0.5))
    loaded = reloaded(lambda x: model(x), input_spec=[ROWS])
    assert loaded.training and model[1].training
    for mode in ("eval", "train"):
        getattr(loaded, mode)(), getattr(model, mode)()
        np.testing.assert_allclose(seeded(loaded, ROWS), seeded(model, ROWS), 1e-5)


def test_a_model_whose_layers_are_in_different_modes(reloaded):
    model = nn.Sequential(nn.Linear(3, 40), nn.Dropout(0.5), nn.Dropout(0.25))
    model[1].eval()
    loaded = reloaded(reloaded(model, input_spec=[ROWS]))
    np.testing.assert_allclose(seeded(loaded, ROWS), seeded(model, ROWS), 1e-5)
    for mode in ("train", "eval"):
        found, expected = (seeded(getattr(each, mode)(), ROWS) for each in (loaded, model))
        np.testing.assert_allclose(found, expected, 1e-5)


class Counter(nn.Layer):
    def __init__(self):
        self.totals = np.zeros((2, 4))
        self.head, self.backwards = self.totals[0, :2], self.totals.T[::-1]

    def forward(self, x):
        self.totals[:] += x

    def read(self):
        return self.head * 1, self.backwards * 1


def test_views_among_the_state_stay_views(reloaded):
    def steps(jit):
        counter = jit(Counter())
        for _ in range(2):
            counter(X)
            yield counter.read()

    assert_same_steps(steps, lambda layer: reloaded(reloaded(layer, input_spec={"forward": [X], "read": []})))


def test_a_view_of_a_parameter_follows_it_and_passes_its_gradient(reloaded):
    class Tied(nn.Layer):
        def __init__(self):
            self.weight = ts.Parameter(np.arange(8.0).reshape(4, 2))
            self.back = self.weight.T[1:]

        def forward(self, x):
            return (x @ self.weight).sum() * (self.back @ x).sum()

    def steps(jit):
        layer = jit(Tied())
        optimizer = ts.optim.SGD(0.01, parameters=layer.parameters())
        for _ in range(2):
            layer(X).backward()
            optimizer.step()
            optimizer.clear_grad()
            yield layer.state_dict()

    assert_same_steps(steps, lambda layer: reloaded(layer, input_spec=[X]))


def test_a_list_that_is_returned_twice_is_one_list(reloaded):
    def twice(x):
        items = [x + 1]
        return items, {"again": items}

    first, second = reloaded(twice, X)(X)
    assert first is second["again"]


@pytest.mark.parametrize("window", [["float64", [9], 0, [8]], ["float64", [2], 0, [-8]], ["object", [1], 0, [8]]])
def test_an_entry_cannot_lie_outside_its_memory(window, path):
    ts.save(Counter(), path, {"forward": [X], "read": []})
    index = index_of(path)
    index["state"][-1]["window"] = window
    write_index(path, index)
    with pytest.raises(ts.LoadError):
        ts.load(path)


def test_a_result_cannot_be_made_to_grow_without_bound(path):
    ts.save(lambda x: x, path, [X])
    index = index_of(path)
    doubled = [["list", [], ["same", k], ["same", k]] for k in range(60)]
    variant_of(index)["result"] = ["list", [], ["list", []], *doubled]
    write_index(path, index)
    with pytest.raises(ts.LoadError, match="parts"):
        ts.load(path)


def test_an_int_for_an_open_float_stays_an_int(reloaded):
    def scale(x, k, shift):
        return x * k + shift

    loaded, counts = reloaded(scale, input_spec=[np.arange(3), NUMBER, NUMBER]), np.arange(3)
    for numbers in [(2, 1), (2, 0.5), (0.5, 1)]:
        np.testing.assert_array_equal(loaded(counts, *numbers), scale(counts, *numbers), strict=True)


def test_saving_does_not_run_an_eval_that_changes_weights(reloaded):
    class Merging(nn.Layer):
        def __init__(self):
            self.weight = ts.Parameter(X)

        def eval(self):
            with ts.no_grad():
                self.weight *= 2
            return super().eval()

        def forward(self, x):
            return x * self.weight

    model = Merging()
    loaded = reloaded(model, input_spec=[X])
    np.testing.assert_array_equal([model(X).numpy(), loaded(X).numpy()], [X * X] * 2)
    with pytest.raises(ValueError, match=r"not saved for eval\(\)"):
        loaded.eval()(X)


class PartlyFrozen(nn.Sequential):
    def train(self):
        super().train()
        self[1].eval()
        return self


def test_a_train_that_keeps_a_sublayer_frozen(reloaded):
    model = PartlyFrozen(nn.Linear(3, 40), nn.Dropout(0.5), nn.Dropout(0.25)).eval()
    loaded = reloaded(model, input_spec=[ROWS])
    np.testing.assert_allclose(seeded(loaded.train(), ROWS), seeded(model.train(), ROWS), 1e-5)


@pytest.mark.parametrize("inlined", [False, True])
def test_a_parent_does_not_call_a_train_of_the_originals_own(inlined, reloaded):
    model = PartlyFrozen(nn.Linear(3, 40), nn.Dropout(0.5), nn.Dropout(0.25)).eval()
    loaded = reloaded(reloaded(model, input_spec=[ROWS]), input_spec=[ROWS])
    parent = nn.Sequential(loaded).train()
    run = ts.to_static(lambda x: parent(x), backend="numpy") if inlined else parent
    assert loaded.training
    with pytest.raises(ValueError, match=r"call `train\(\)` or `eval\(\)` of the loaded model too"):
        run(ROWS)
    loaded.train()
    np.testing.assert_allclose(seeded(run, ROWS), seeded(model.train(), ROWS), 1e-5)


class Noisy(nn.Layer):
    def __init__(self):
        self.drop = nn.Dropout(0.5)

    def forward(self, x):
        return self.drop(ts.to_tensor(x))


@pytest.mark.parametrize("route", ["loaded", "saved again", "converted"])
@pytest.mark.parametrize(
    "switch",
    [
        lambda model: model.drop.eval(),
        lambda model: [layer.eval() for layer in model.sublayers()],
        lambda model: setattr(model, "drop", nn.ReLU()),
        lambda model: setattr(model, "training", False),
    ],
)
def test_a_part_of_a_loaded_model_cannot_be_switched(switch, route, reloaded):
    loaded = reloaded(Noisy(), input_spec=[ROWS])
    if route == "saved again":
        loaded = reloaded(loaded, input_spec=[ROWS])
    with pytest.raises((AttributeError, TypeError), match="switch that part before you save"):
        (ts.to_static(switch, backend="numpy") if route == "converted" else switch)(loaded)
    np.testing.assert_array_equal(seeded(loaded, ROWS), seeded(Noisy(), ROWS))


@pytest.mark.parametrize("through_parent", [False, True])
def test_a_converted_function_switches_a_loaded_model_on_every_call(through_parent, reloaded):
    loaded = reloaded(Noisy(), input_spec=[ROWS])
    model = nn.Sequential(loaded) if through_parent else loaded
    switch = ts.to_static(lambda: hasattr(model.eval(), "absent"), backend="numpy")
    for _ in range(3):
        assert loaded.train().training and not switch() and not loaded.training
        np.testing.assert_array_equal(loaded(ROWS).numpy(), ROWS)


def test_the_flag_of_a_loaded_model_without_sublayers_can_be_set(reloaded):
    loaded = reloaded(nn.Dropout(0.5), input_spec=[ROWS])
    loaded.training = False
    np.testing.assert_array_equal(loaded(ROWS), ROWS)
    assert loaded.sublayers() == []


def test_a_weight_of_a_loaded_model_cannot_be_replaced(reloaded):
    with pytest.raises(AttributeError, match="set_state_dict"):
        reloaded(nn.Linear(3, 2), input_spec=[ROWS]).weight = ts.Parameter(ROWS.T)


def test_two_generators_on_one_stream_are_refused(path):
    bits = np.random.PCG64(0)
    first, second = np.random.Generator(bits), np.random.Generator(bits)
    with pytest.raises(ts.UnsupportedError, match="shares its bit generator"):
        ts.save(lambda: first.random() + second.random(), path, [])


@pytest.mark.parametrize("inlined", [False, True])
def test_gathered_keywords_keep_their_order(inlined, reloaded):
    @ts.to_static
    def stacked(*, gain, shift, **rows):
        return np.stack(list(rows.values())) * gain + shift

    stacked(gain=X, shift=X, a=X + 1, b=X + 2)
    model = reloaded(stacked)
    loaded = ts.to_static(lambda **named: model(**named), backend="numpy") if inlined else model
    np.testing.assert_array_equal(
        loaded(a=X, shift=X + 1, b=X * 0, gain=X + 2), np.stack([X, X * 0]) * (X + 2) + (X + 1)
    )
    with pytest.raises(ValueError, match="keywords come in the order a, b"):
        loaded(gain=X, shift=X, b=X + 2, a=X + 1)


def by_class(x, y):
    return (x * 2 if isinstance(x, np.ndarray) else x * 3) + (y * 5 if type(y + 1) is np.ndarray else y * 7)


def by_gradient(x, y):
    return x * 2 + y if getattr(x, "stop_gradient", True) else x * 3 + y


def by_class_in_a_loop(x, y):
    while x.sum() < 100:
        x = abs(x + y) * (2 if hasattr(x, "detach") else 3) + 1
    return x


@pytest.mark.parametrize("route", ["loaded", "inlined", "saved again"])
@pytest.mark.parametrize("fn", [by_class, by_gradient, by_class_in_a_loop])
def test_a_type_test_sees_each_calls_arguments(fn, route, reloaded):
    specs = [ts.InputSpec([4], "float64")] * 2
    forms = [X, ts.to_tensor(X), ts.to_tensor(X, stop_gradient=False)]

    def saved(fn):
        loaded = reloaded(fn, input_spec=specs)
        if route == "loaded":
            return loaded
        caller = ts.to_static(lambda x, y: loaded(x, y), backend="numpy")
        return caller if route == "inlined" else reloaded(caller, input_spec=specs)

    def steps(jit):
        run = jit(fn)
        yield from (run(x, y) for x in forms for y in forms)

    assert_same_steps(steps, saved)


@pytest.mark.parametrize("inlined", [False, True])
def test_a_python_bool_stays_one(inlined, reloaded):
    def flagged(x, flag, other):
        return x * (2 if flag is True else 3), ~flag, flag + other, flag, np.False_

    def saved(fn):
        loaded = reloaded(fn, input_spec=[X, *[ts.InputSpec([], "bool")] * 2])
        return ts.to_static(lambda *args: loaded(*args), backend="numpy") if inlined else loaded

    def steps(jit):
        run = jit(flagged)
        for flag in (True, False, np.True_, np.array(True)):
            yield from (run(X, flag, other) for other in (True, np.True_))

    assert_same_steps(steps, saved)
