"""Changing an object's attributes, and changing them back."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute of this one object. If someone else sets it meanwhile, theirs stays."""
    before = {name: vars(owner)[name]} if name in vars(owner) else {}
    vars(owner)[name] = value
    try:
        yield
    finally:
        if vars(owner).get(name) is value:
            del vars(owner)[name]
            vars(owner).update(before)


def wrapped(owner: Any, name: str, around: Callable[..., Any]) -> Any:
    """Have `around` called in a method's place, with the method as its first argument."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        return around(method, *args, **kwargs)

    return replaced(owner, name, call)
