"""The errors and warnings that fxprecision raises."""

import difflib
import warnings
from collections.abc import Iterable


class PolicyError(ValueError):
    """A policy cannot be read, or cannot be honoured on this model."""


class CoverageError(RuntimeError):
    """Part of the model did not run as its policy says. `findings` has one line for each."""

    def __init__(self, findings: Iterable[str] | str) -> None:
        self.findings = [findings] if isinstance(findings, str) else list(findings)
        super().__init__(self.findings)

    def __str__(self) -> str:
        return "the policy does not hold:\n" + "\n".join(f"- {line}" for line in self.findings)


class InputError(ValueError):
    """A command cannot use what it was given: a model, a text, a file or an extra."""


class PrecisionWarning(UserWarning):
    """Some values are less precise than the policy suggests."""


class KernelWarning(RuntimeWarning):
    """A fast kernel cannot be used; slower torch ops compute the same values."""


def warn(message: object, stacklevel: int = 2) -> None:
    """Give a `PrecisionWarning`. `stacklevel` counts from the caller, as `warnings.warn`'s does."""
    warnings.warn(f"fxprecision: {message}", PrecisionWarning, stacklevel=stacklevel + 1)


def suggest(word: object, choices: Iterable[str]) -> str:
    """Return the end of an error message: the valid word nearest to `word`, or all of them."""
    valid = list(choices)
    near = difflib.get_close_matches(str(word).lower(), valid, n=1, cutoff=0.4)
    return f"did you mean {near[0]!r}?" if near else f"expected one of: {', '.join(valid[:12])}"


def first_line(error: BaseException) -> str:
    """Describe somebody else's exception in one line."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__
