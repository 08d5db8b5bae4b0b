"""Native Fourier transforms are NumPy's own, on any layout and for any number of threads."""

import os
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tostatic as ts


def transforms(x):
    half = np.fft.rfft(x[::-1], axis=1, norm="ortho")
    return half, np.fft.irfft(half, x.shape[1], 1), np.fft.fft(x, axis=0), np.fft.ifft(x[:, ::2] * 1j, norm="forward")


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float64", 1e-12)])
def test_batches_of_rows_on_any_axis(dtype, tolerance):
    static = ts.to_static(transforms, input_spec=[ts.InputSpec([None] * 3, dtype)])
    for shape in [(1, 1, 1), (3, 7, 2), (2, 5, 0), (4, 16, 32), (3, 211, 130), (2, 2, 20_000)]:
        x = np.random.default_rng(0).normal(size=shape).astype(dtype)
        if not shape[-1]:
            with pytest.raises(ValueError, match=r"data points \(0\)"):
                static(x)
            continue
        for found, expected in zip(static(x), transforms(x), strict=True):
            assert_allclose(found, expected, atol=tolerance * np.abs(expected).max(), strict=True)
            assert found.strides == expected.strides or 1 in shape
    assert "left to NumPy: none" in static.explain()


def test_a_run_time_length_keeps_the_layout():
    def padded(x, n):
        return np.fft.fft(x, n), np.fft.irfft2(x, np.array([3, 4]))

    x, n = np.asfortranarray(np.eye(3)), np.int64(5)
    assert [y.strides for y in ts.to_static(padded, backend="numpy")(x, n)] == [y.strides for y in padded(x, n)]


def test_no_rows():
    assert ts.to_static(lambda x: np.fft.rfft(x))(np.zeros((0, 4))).shape == (0, 3)


def test_sizes_without_axes_warn_as_in_numpy():
    with pytest.warns(DeprecationWarning, match="`axes` should not be `None`"):
        found = ts.to_static(lambda x: np.fft.fftn(x, (3,)), backend="numpy")(np.eye(2))
    assert_allclose(found, np.fft.fft(np.eye(2), 3))


SCRIPT = """
import resource, numpy as np, tostatic as ts

@ts.to_static(input_spec=[ts.InputSpec([None, None], "complex128")])
def spectrum(z):
    return np.fft.fft2(z)

z = np.random.default_rng(0).normal(size=(301, 256)) + 0j
assert np.array_equal(spectrum(z), np.fft.fft2(z))

z, small = np.ones((1, 1_000_003), complex), np.ones((1, 2**18), complex)
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 4 * z.nbytes,) * 2)
assert spectrum(small)[0, :2].tolist() == [2**18, 0]
try:
    spectrum(z)  # its length is a prime, whose plan is many times the size of the result
except MemoryError:
    print("no memory")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_on_three_threads_and_without_memory(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    environment = {**os.environ, "TOSTATIC_NUM_THREADS": "3"}
    done = subprocess.run([sys.executable, tmp_path / "script.py"], env=environment, capture_output=True, timeout=120)
    assert done.stdout == b"no memory\n", done.stderr.decode()
