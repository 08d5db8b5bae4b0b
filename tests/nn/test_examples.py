import runpy
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose


def main_of(example):
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{example}.py"))["main"]


@pytest.fixture
def plot(tmp_path, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "agg")
    return tmp_path / "plot.png"


def test_the_cnn_reaches_98_percent():
    assert main_of("cnn_digits")() >= 0.98


def test_the_physics_informed_network_finds_the_solution(plot):
    assert main_of("physics_informed")(plot) < 0.02
    assert plot.exists()


def test_the_ode_fit_finds_the_rates(plot):
    assert_allclose(main_of("fit_ode")(plot), [1.1, 0.4, 0.1, 0.4], rtol=0.05)


def test_phase_retrieval_finds_the_specimen(plot):
    assert main_of("phase_retrieval")(plot) < 0.01
    assert plot.exists()


def test_waveform_inversion_finds_the_anomalies(plot):
    assert main_of("waveform_inversion")(plot) < 0.25
    assert plot.exists()


def test_the_sampler_follows_the_eager_chain_and_finds_the_weights():
    main = main_of("no_u_turn")
    chain, example, rng = main(), main.__globals__, np.random.default_rng(0)
    assert_allclose(chain.mean(axis=0), [1.5, -2.0, 0.5], atol=0.4)
    assert_allclose(chain[:10], example["sample"](*example["make_data"](rng), 210, rng)[200:], rtol=1e-6)


def test_the_custom_op_is_checked_to_second_order(capsys):
    main_of("custom_op_scipy")()
    assert "curvature" in capsys.readouterr().out
