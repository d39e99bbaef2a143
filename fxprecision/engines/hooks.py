"""Finding a part of a serving engine that a plugin relies on."""

import functools
import importlib
import inspect
from typing import Any

from fxprecision.errors import PolicyError, first_line


def find(engine: str, tested: str, module: str, name: str, *parameters: str) -> Any:
    """Return `name` in `module`. Raise `PolicyError` unless it begins with these parameters."""
    try:
        found = functools.reduce(getattr, name.split("."), importlib.import_module(module))
        taken = tuple(inspect.signature(found).parameters) if parameters else ()  # type: ignore[arg-type]
    except (ImportError, AttributeError) as error:
        problem = first_line(error)
    else:
        if taken[: len(parameters)] == parameters:
            return found
        problem = f"it takes ({', '.join(taken)}), not ({', '.join(parameters)})"
    version = importlib.import_module(engine.lower()).__version__
    raise PolicyError(
        f"fxprecision cannot apply a policy in {engine} {version}: its hook {name} has changed "
        f"({problem}). {engine} {tested} is the release that is tested"
    )
