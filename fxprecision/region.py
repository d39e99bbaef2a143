"""Where pickles of 0.1.0 look for `Recipe`."""

from fxprecision.semantics.region import Recipe

__all__ = ["Recipe"]
