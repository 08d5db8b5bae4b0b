"""Models of builtins and libraries. Importing the package registers them in `semantics/replacements.py`."""

from . import declarations, draws, iterators, ordering, reflection, standard, warning_filters  # noqa: F401
