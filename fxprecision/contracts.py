"""Where pickles of 0.1.0 look for `Terms`."""

from fxprecision.semantics.contracts import Terms

__all__ = ["Terms"]
