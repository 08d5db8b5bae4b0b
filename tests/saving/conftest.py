import pytest

import tostatic as ts


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.tsp"


@pytest.fixture
def reloaded(path):
    """Saves and loads. A function is first called on `args`, unless there is an `input_spec`."""

    def save_and_load(obj, *args, input_spec=None, backend="numpy", **kwargs):
        if args or kwargs:
            obj = ts.to_static(obj, backend="numpy")
            obj(*args, **kwargs)
        ts.save(obj, path, input_spec)
        return ts.load(path, backend=backend)

    return save_and_load
