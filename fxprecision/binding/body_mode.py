"""Running a plain function on the body's kernels, as their tests and benchmarks do."""

from fxprecision.binding.runtime.mode import with_body as under

__all__ = ["under"]
