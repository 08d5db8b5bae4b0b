"""NumPy's releases differ in a few corners, where tostatic follows the newest. Older ones are no oracle there."""

import numpy as np
import pytest


def has_numpy(version):
    return np.lib.NumpyVersion(np.__version__) >= f"{version}.0"


def needs_numpy(version, reason):
    return pytest.mark.skipif(not has_numpy(version), reason=f"before NumPy {version}, {reason}")
