"""NumPy's functions in terms of ops. Importing a module registers its compositions."""

import importlib
import pkgutil

import numpy as np

from ..operands.dispatch import COMPOSITIONS

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

# A method with no composition of its own takes the same arguments as the function of its name.
for _name, _method in vars(np.ndarray).items():
    if callable(_method) and _name != "resize" and vars(np).get(_name) in COMPOSITIONS:
        COMPOSITIONS.setdefault(_method, COMPOSITIONS[vars(np)[_name]])
