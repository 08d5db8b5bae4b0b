"""Gradients through complex numbers in whole functions, against finite differences and torch."""

import cmath

import numpy as np
import pytest
import scipy.fft
import scipy.linalg
from numpy.testing import assert_allclose

import tostatic as ts
from tostatic_runtime.ir import Op, array


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def complex_normal(*shape):
    return normal(*shape, seed=1) + 1j * normal(*shape, seed=2)


def differences(fn, x, step=1e-6):
    """`d/dre + 1j * d/dim`, for each element."""
    found = np.zeros_like(x)
    for index in np.ndindex(x.shape):
        for unit in (1, 1j) if np.iscomplexobj(x) else (1,):
            nudge = np.zeros_like(x)
            nudge[index] = step * unit
            found[index] += unit * (fn(x + nudge) - fn(x - nudge)) / (2 * step)
    return found


@pytest.fixture(params=["eager", "converted"])
def convert(request):
    return (lambda fn: fn) if request.param == "eager" else (lambda fn: ts.to_static(fn, backend="numpy"))


def soliton(potential):
    k, psi, time = np.fft.fftfreq(8) * 5, np.exp(-(np.linspace(-2, 2, 8) ** 2)) + 0j, 0.0
    while time < 0.5:
        step = 0.05 / np.max(np.abs(psi))
        psi = psi * np.exp(-1j * step * (potential + np.abs(psi) ** 2))
        psi, time = np.fft.ifft(np.exp(-1j * step * k**2) * np.fft.fft(psi)), time + step
    return np.abs(psi[2]) ** 2 + np.angle(psi[3])


def filtered(x):
    return np.sum(np.fft.irfft2(np.fft.rfft2(x.reshape(2, 4), s=(3, 5)) ** 2, s=(3, 6)) ** 2)


def coating(x):
    """Light beyond the critical angle, so every root and arc sine is on its branch cut."""
    total = np.eye(2) + 0j
    for k in range(4):
        index = 1 + 0.1 * np.tanh(x[k])
        cosine = np.cos(np.arcsin(1.4 / index + 0j))
        delay, admittance = x[4 + k] * index * cosine, index * cosine
        rows = [np.cos(delay), 1j * np.sin(delay) / admittance], [1j * np.sin(delay) * admittance, np.cos(delay)]
        total = total @ np.stack([np.stack(row) for row in rows])
    return np.abs(total[0, 0] + total[0, 1] + 0.3j) ** 2


def bands(x):
    a = x[:4].reshape(2, 2) + 1j * x[4:].reshape(2, 2)
    values, vectors = np.linalg.eigh(a + a.conj().T)
    return values[0] + np.abs(vectors[0, 1]) ** 2 + np.linalg.solve(a, np.ones(2))[0].imag


def written_by_parts(x):
    z = x[:4] * (1 + 2j)
    z.imag = x[4:] ** 2
    z[1:].real *= z[:-1].imag
    z.imag[0] = 3
    return np.sum(np.sqrt(z)[:3].real)


def python_numbers(x):
    z = x[0].item() + 1j * x[1].item()
    w = (z.conjugate() * 2 - 1 / z) ** 2 + (z.real - 9) ** complex(0.5)
    return abs(w) + w.imag * z.real + (np.ones(2, np.complex64) * z).itemsize * x[2]


def spectrum_misfit(z):
    return np.sum((np.abs(np.fft.fft(z)) - 1) ** 2)


@pytest.mark.parametrize("fn", [soliton, filtered, coating, bands, written_by_parts, python_numbers, spectrum_misfit])
def test_to_second_order(fn, convert):
    x, direction = (
        (complex_normal(8), complex_normal(8)[::-1]) if fn is spectrum_misfit else (normal(8), normal(8) ** 2)
    )
    slope = convert(ts.grad(fn))
    assert_allclose(slope(x), differences(fn, x), rtol=1e-5, atol=1e-6)
    curvature = convert(ts.grad(lambda x: np.vdot(ts.grad(fn)(x), direction).real))
    assert_allclose(curvature(x), (slope(x + 1e-6 * direction) - slope(x - 1e-6 * direction)) / 2e-6, 1e-5, 1e-5)


@pytest.mark.parametrize("fn", [soliton, coating, written_by_parts])
def test_natively(fn):
    slope = ts.to_static(ts.grad(fn))
    assert_allclose(slope(normal(8)), differences(fn, normal(8)), rtol=1e-5, atol=1e-6)
    assert "left to NumPy: none" in slope.explain()


def test_what_only_conversion_reaches():
    def gate(controls):
        state, drift, drive = np.array([1, 0j]), np.diag([1.0, -1.0]), np.array([[0, -1j], [1j, 0]])
        for control in controls:
            state = scipy.linalg.expm(-0.3j * (drift + control * drive)) @ state
        return abs(cmath.exp(complex(controls[0], 1)) * np.vdot([0, 1], state)) ** 2

    assert_allclose(ts.to_static(ts.grad(gate), backend="numpy")(normal(5)), differences(gate, normal(5)), atol=1e-8)


@pytest.mark.parametrize("square", [lambda r: r**2, np.square, lambda r: r * r])
def test_a_probability_has_its_curvature_where_the_amplitude_is_zero(square):
    def probability(angles):
        return square(np.abs(np.sin(angles) * 1j)).sum() + square(abs(complex(angles[0], 0)))

    assert_allclose(ts.to_static(ts.hessian(probability), backend="numpy")(np.zeros(2)), np.diag([4, 2]))


def test_the_gradient_for_a_magnitude_is_still_its_own(convert):
    assert convert(lambda z: ts.grad(lambda r: r**2)(np.abs(z)))(np.complex128(3 + 4j)) == 10


def test_a_python_complex_has_a_gradient(convert):
    assert convert(ts.grad(lambda z: abs(z - 1j) ** 2))(2 + 3j) == pytest.approx(4 + 4j)


def test_single_precision_stays_single(convert):
    z = complex_normal(6)
    found = convert(ts.grad(spectrum_misfit))(z.astype(np.complex64))
    assert found.dtype == np.complex64
    assert_allclose(found, differences(spectrum_misfit, z), rtol=1e-4)


@pytest.mark.parametrize(
    ("fn", "point", "expected"),
    [
        (lambda z: np.abs(z).sum(), [0j, 3 + 4j], [0, 0.6 + 0.8j]),
        (np.linalg.norm, [0j, 0j], [0, 0]),
        (lambda z: np.prod(z).imag, [0j, 2j], [2, 0]),
        (lambda z: np.linalg.det(z.reshape(2, 2)).real, [1, 1j, 2j, -2], [-2, 2j, 1j, 1]),
        (lambda z: np.where(z != 0, np.log(z), 0).sum().imag, [0j, 2], [0, 0.5j]),
        (lambda z: np.fft.fft(np.sqrt(z), 1)[0].real, [1 + 0j, 0], [0.5, 0]),
        (lambda z: np.fft.fft(np.sqrt(z)[:, None])[0, 0].real, [1 + 0j, 0], [0.5, 0]),
    ],
)
def test_kinks_and_unused_poles(fn, point, expected, convert):
    with np.errstate(all="ignore"):
        assert_allclose(convert(ts.grad(fn))(np.array(point)), expected, atol=1e-12)


@pytest.mark.parametrize("shape", [(3, 3), (4, 3), (9, 2), (3, 4), (2, 9)], ids=str)
def test_singular_vectors_follow_lapacks_phases(shape):
    def loss(a):
        u, _, vh = np.linalg.svd(a, full_matrices=False)
        return (u[1, 0] + 2 * vh[1, 1]).imag

    assert_allclose(ts.grad(loss)(complex_normal(*shape)), differences(loss, complex_normal(*shape)), atol=1e-6)


@pytest.mark.parametrize("shape", [(2, 3), (5, 2)], ids=str)
def test_the_full_form_of_svd(shape, convert):
    def leading(a):
        u, s, vh = np.linalg.svd(a)
        return np.abs(u[:, :1] * s[0] @ vh[:1] + 1).sum()

    def last(a):
        u, _, vh = np.linalg.svd(a)
        return (u[0, -1] + vh[-1, 0]).real

    a = complex_normal(*shape)
    assert_allclose(convert(ts.grad(leading))(a), differences(leading, a), atol=1e-7)
    expected = differences(last, a.real) if shape == (2, 3) else np.nan  # only one null vector is determined
    assert_allclose(convert(ts.grad(last))(a.real), expected, atol=1e-7)
    assert np.isnan(convert(ts.grad(last))(a)).all()


def test_the_angle_of_a_tiny_or_a_huge_number(convert):
    z = np.array([3e-25 + 4e-25j, 3e25 - 4e25j], np.complex64)
    assert_allclose(convert(ts.grad(lambda z: np.angle(z).sum()))(z), 1j / z.conj(), rtol=1e-5)


def test_padding_to_a_fast_length_that_is_known_only_at_run_time():
    def energy(x):
        n = scipy.fft.next_fast_len(2 * len(x) - 1, real=True)
        return np.sum(scipy.fft.irfft(scipy.fft.rfft(x, n) ** 2, n) ** 2)

    slope = ts.to_static(ts.grad(energy), backend="numpy", input_spec=[ts.InputSpec([None], "float64")])
    for x in (normal(4), normal(7)):
        assert_allclose(slope(x), differences(energy, x), rtol=1e-6)


def test_a_phase_that_lapack_leaves_to_chance_matters_only_if_it_is_used(convert):
    a = scipy.linalg.block_diag(-9.0, complex_normal(3, 3))  # so three eigenvectors start with 0

    def density(a):
        vector = np.linalg.eigh(a)[1][:, 2]
        return np.outer(vector, vector.conj())[1, 2].imag

    assert_allclose(convert(ts.grad(density))(a), differences(density, a), atol=1e-7)
    assert np.isnan(convert(ts.grad(lambda a: np.linalg.eigh(a)[1][2, 2].imag))(a)).any()


def test_a_complex_result_has_no_one_gradient(convert):
    with pytest.raises(ts.GradientError, match="its `.real`"):
        convert(ts.grad(lambda x: np.sum(x * 1j)))(normal(2))
    x = ts.Parameter(np.array([1 + 2j]))
    (x * x).backward(np.array([1j]))
    assert x.grad.item() == np.conj(2 + 4j) * 1j


def test_a_rule_that_says_nothing_of_complex_numbers_is_refused(monkeypatch):
    monkeypatch.setattr("tostatic_runtime.ir.op.REGISTRY", {})
    cube = Op("cube", lambda x: x**3, lambda x: array(x.dtype, x.shape), lambda wanted, g, out, x: [3 * g * x * x])
    z = ts.Parameter(complex_normal(2))
    with pytest.raises(ts.GradientError, match="`cube` has no gradient for complex numbers"):
        cube(z).real.sum().backward()


@ts.custom_op
def mixed(z):
    return z * z * np.conj(z)


@mixed.backward
def mixed_backward(z, out_grad):
    return 2 * np.abs(z) ** 2 * out_grad + z * z * np.conj(out_grad)


def test_a_custom_rule_takes_and_gives_gradients_as_they_are(convert):
    def loss(z):
        return np.sum(np.sin(mixed(z)).imag)

    assert_allclose(convert(ts.grad(loss))(complex_normal(3)), differences(loss, complex_normal(3)), rtol=1e-6)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda p: ts.optim.SGD(0.01, p, 0.1), lambda optim, p: optim.SGD(p, 0.01, weight_decay=0.1)),
        (lambda p: ts.optim.Momentum(0.01, 0.9, p, True), lambda optim, p: optim.SGD(p, 0.01, 0.9, nesterov=True)),
        (lambda p: ts.optim.Adam(0.1, parameters=p), lambda optim, p: optim.Adam(p, 0.1)),
        (lambda p: ts.optim.AdamW(0.1, parameters=p), lambda optim, p: optim.AdamW(p, 0.1)),
    ],
    ids=["SGD", "Momentum", "Adam", "AdamW"],
)
def test_optimisers_step_as_torchs_do(ours, theirs, convert):
    torch = pytest.importorskip("torch")
    z, twin = ts.Parameter(complex_normal(6)), torch.tensor(complex_normal(6), requires_grad=True)
    optimizer, peer = ours([z]), theirs(torch.optim, [twin])

    def step():
        optimizer.clear_grad()
        spectrum_misfit(z).backward()
        optimizer.step()

    step = convert(step)
    for _ in range(4):
        step()
        peer.zero_grad()
        ((torch.fft.fft(twin).abs() - 1) ** 2).sum().backward()
        peer.step()
    assert_allclose(z.numpy(), twin.detach().numpy(), rtol=1e-7)


def test_clipping_measures_both_parts():
    (clipped,) = ts.nn.ClipGradByGlobalNorm(1)([np.array([3 + 4j])])
    assert_allclose(clipped, [0.6 + 0.8j])


def test_a_saved_function_keeps_its_complex_gradient(tmp_path):
    ts.save(spectrum_misfit, tmp_path / "f.tsp", [ts.InputSpec([None], "complex128")])
    loaded = ts.load(tmp_path / "f.tsp", backend="numpy")
    for n in (1, 5):
        z = ts.to_tensor(complex_normal(n), stop_gradient=False)
        loaded(z).backward()
        assert_allclose(z.grad.numpy(), differences(spectrum_misfit, complex_normal(n)), rtol=1e-6)
