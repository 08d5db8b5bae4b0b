"""Every op of the runtime, whichever modules the other tests have imported."""

import importlib
import pkgutil

import tostatic_runtime
from tostatic_runtime.ir import REGISTRY


def registered_ops():
    for module in pkgutil.walk_packages(tostatic_runtime.__path__, "tostatic_runtime."):
        if not module.name.endswith("__main__"):
            importlib.import_module(module.name)
    return dict(REGISTRY)
