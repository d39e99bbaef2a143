"""Following the scores of attention that a model writes out as matmuls and a softmax.

Such attention weighs its values with a matmul over keys, whose number and place vary with padding
and the cache. That matmul needs the ordered kernel, which is too slow for all of them. Dynamo
traces this module.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fxprecision.semantics import calls

MATMULS = frozenset(("matmul", "rmatmul", "mm", "bmm", "baddbmm", "mv", "einsum", "tensordot"))
_SOURCES = frozenset(("softmax", "_safe_softmax", "exp"))
_MASKS = frozenset(("masked_fill", "where", "tril", "triu"))
_KEEPERS = calls.CASTS | calls.VIEWS | {"dropout", "pad", "gather"}  # of their first operand
_POINTWISE = calls.STEPS | calls.SCORINGS | _MASKS
FOLLOWED = _KEEPERS | _POINTWISE
_MOST = 6  # tensors of shares. Dynamo never frees one, and pays for each in every call
_Held = tuple[bool, Any]  # whether it is held weakly; and the reference, or the tensor


class Shares:
    """What is known of the latest attention scores, without keeping them alive.

    *Scores* are the product of two activations. *Shares* come from a softmax, or are scores that
    have been masked, as in linear attention.

    Attributes:
        follows: Whether there is any such tensor, which spares most calls a closer look.
    """

    def __init__(self) -> None:
        self.follows = False
        self._scores: list[_Held] = []
        self._shares: list[_Held] = []

    def orders(self, name: str, operands: Sequence[Any]) -> bool:
        """Whether this call is a matmul that may sum over keys, or adds a mask to scores."""
        if name == "add":
            return len(operands) == 2 and _among(self._scores, operands[:1]) and _masks(*operands)
        if name not in MATMULS or (factors := _activations(operands)) is None:
            return False
        return _among(self._shares, factors) or all([t.dim() >= 4 for t in factors])  # noqa: C419

    def note(self, name: str, operands: Sequence[Any], result: Any) -> None:
        if name in _SOURCES:
            self._add_shares(result)
        elif name in MATMULS:
            factors = _activations(operands)
            alike = factors is not None and factors[0].dim() == factors[-1].dim()
            is_scores = alike and not _among(self._shares, operands)
            self._scores = [_held(result)] if is_scores else []
            self._prune()
        elif self.follows and name in FOLLOWED and isinstance(result, Tensor):
            keeps = name in _KEEPERS
            sources = operands[:1] if keeps else [v for v in operands if _is_like(v, result)]
            if _among(self._shares, sources):
                self._add_shares(result)
            elif _among(self._scores, sources):
                if name in _MASKS or (name == "mul" and self._is_masked_by(operands)):
                    self._add_shares(result)
                self._scores = [_held(result)]
            elif name == "add":  # at least once in each layer
                self._prune()

    def _is_masked_by(self, operands: Sequence[Any]) -> bool:
        """Whether the scores' factor is a mask, or a matrix that they share, such as a decay."""
        if len(operands) != 2:
            return False
        scores, other = operands if _among(self._scores, operands[:1]) else operands[::-1]
        is_shared = _masks(scores, other) and _is_like(other, scores)
        return is_shared and (other.dim() < scores.dim() or not other.is_floating_point())

    def _add_shares(self, tensor: Tensor) -> None:
        self._shares = [_held(tensor), *self._shares[: _MOST - 1]]
        self.follows = True

    def _prune(self) -> None:
        self._shares = [held for held in self._shares if _alive(held) is not None]
        self._scores = [held for held in self._scores if _alive(held) is not None]
        self.follows = len(self._shares) + len(self._scores) > 0


def _held(tensor: Tensor) -> _Held:
    """Dynamo cannot carry these references across a graph break, and frees no tensor anyway."""
    return (False, tensor) if torch.compiler.is_compiling() else (True, weakref.ref(tensor))


def _alive(held: _Held) -> Tensor | None:
    return held[1]() if held[0] else held[1]


def _among(known: list[_Held], values: Sequence[Any]) -> bool:
    for is_weak, held in known:  # a generator, or a call of `_alive`, costs several times more
        tensor = held() if is_weak else held
        for value in values if tensor is not None else ():
            if value is tensor:
                return True
    return False


def _activations(operands: Sequence[Any]) -> list[Tensor] | None:
    """Return the two factors of a matmul, or None if one is a weight."""
    factors = [value for value in operands if isinstance(value, Tensor)][-2:]
    return None if any([isinstance(t, nn.Parameter) for t in factors]) else factors  # noqa: C419


def _masks(scores: Tensor, other: object) -> bool:
    """Whether `other` could be a mask on these scores. Experts' products have two axes by then."""
    return isinstance(other, Tensor) and scores.dim() >= 3 and other.dim() >= 2


def _is_like(value: object, result: Tensor) -> bool:
    """Whether an operand spans the result's last axis, as top-k weights do not."""
    return isinstance(value, Tensor) and value.shape[-1:] == result.shape[-1:]
