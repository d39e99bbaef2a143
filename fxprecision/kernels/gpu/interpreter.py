"""Making Triton's interpreter compute what a GPU does, for the length of one of our launches.

As shipped, it returns garbage for a bf16 `dot`, and truncates where a GPU rounds.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle as Handle


def _floats(handle: Handle) -> np.ndarray:
    """Return an interpreter's tensor as floats. It keeps bf16 as raw 16-bit integers."""
    if handle.dtype.scalar == tl.bfloat16:
        return (handle.data.astype(np.uint32) << 16).view(np.float32)
    return handle.data


@contextlib.contextmanager
def corrected() -> Iterator[None]:
    builder = interpreter.InterpreterBuilder
    cast, patch_tensor = builder.cast_impl, interpreter._patch_lang_tensor
    options = interpreter.interpreter_builder.options
    unchecked = dataclasses.replace(options, sanitize_overflow=options.debug)

    def dot(self: object, a: Handle, b: Handle, acc: Handle, *_: object) -> Handle:
        if a.dtype.scalar == tl.float32:  # without tensor cores it is one chain of FMAs along K
            total = acc.data
            for left, right in zip(a.data.T.astype(np.float64), b.data, strict=True):
                total = (total + left[:, None] * right).astype(np.float32)
            return Handle(total, tl.float32)
        # In float64, so that the result cannot depend on how BLAS treats a tile's shape.
        product = _floats(a).astype(np.float64) @ _floats(b).astype(np.float64)
        return Handle((product + acc.data).astype(np.float32), tl.float32)

    def nearest_even(self: object, source: Handle, target: tl.dtype) -> Handle:
        if target.scalar == tl.bfloat16 and source.dtype.scalar.is_floating():
            rounded = torch.tensor(_floats(source).astype(np.float32)).bfloat16()
            return Handle(rounded.view(torch.uint16).numpy(), tl.bfloat16)
        if source.dtype.scalar == tl.bfloat16:
            source = Handle(_floats(source), tl.float32)
        return cast(self, source, target)

    def patch_with_index(tensor: type[tl.tensor], scope: Any) -> None:
        patch_tensor(tensor, scope)  # Triton 3.6's `__index__` fails under NumPy 2.4
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    with (
        mock.patch.multiple(builder, create_dot=dot, cast_impl=nearest_even),
        mock.patch.object(interpreter, "_patch_lang_tensor", patch_with_index),
        # For speed alone: as shipped, it patches the language anew at each call of a helper,
        # and works out overflow checks that only debug mode reads.
        mock.patch.object(interpreter, "_patch_lang", functools.cache(interpreter._patch_lang)),
        mock.patch.object(interpreter.interpreter_builder, "options", unchecked),
        np.errstate(all="ignore"),  # a GPU is silent about overflow too
    ):
        yield
