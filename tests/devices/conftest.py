"""Each test runs on a device of array-api-strict that refuses to mix with host memory, and on a GPU if there is one."""

import contextlib

import array_api_strict
import pytest

import tostatic as ts
from tostatic_runtime.devices import DeviceError, choice

DEVICES = {"strict": array_api_strict.Device("device1")}
with contextlib.suppress(DeviceError):
    DEVICES["cuda"] = ts.to_tensor(0, device="cuda").device


@pytest.fixture(params=DEVICES)
def device(request):
    return DEVICES[request.param]


@pytest.fixture
def strict():
    """For the tests that count on what this device lacks."""
    return DEVICES["strict"]


@pytest.fixture(autouse=True)
def nothing_has_warned_yet(monkeypatch):
    monkeypatch.setattr(choice, "_warned", set())


@pytest.fixture(params=["eager", "converted"])
def mode(request):
    """A decorator that leaves a function as it is, or converts it."""
    return ts.to_static if request.param == "converted" else lambda fn: fn
