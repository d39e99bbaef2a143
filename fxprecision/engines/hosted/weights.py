"""Loading a checkpoint's or a trainer's tensors into a hosted model."""

import copy
import re
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from fxprecision.ops import sharded


class Weights:
    """Copies tensors into a transformers model in place, converted as `from_pretrained` would.

    Attributes:
        waiting: For each tensor that a checkpoint stores in parts, such as all experts of a
            layer, those that have come so far. The rest may come in a later call.
        strict: Whether a name that the model lacks is an error. A checkpoint may hold layers that
            transformers leaves out, so those that came before this was set stay harmless.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self._model, self._own = model, model.state_dict(keep_vars=True)
        self._names = defaultdict[int, list[str]](list)  # a tied weight has several
        for name, tensor in self._own.items():
            self._names[id(tensor)].append(name)
        changes = get_model_conversion_mapping(model)
        self._renamings = [each for each in changes if isinstance(each, loading.WeightRenaming)]
        self._converters = [each for each in changes if isinstance(each, loading.WeightConverter)]
        self.waiting: dict[str, dict[str, tuple[str, Tensor]]] = {}
        self.strict, self._unused, self._filled = False, set[str](), set[str]()

    def left_out(self) -> list[str]:
        """Return the tensors that a checkpoint has not filled, if one has come."""
        return [name for name in self._own if self._filled and name not in self._filled]

    @torch.no_grad()
    def load(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        """Return the model's names of the tensors that were filled."""
        filled: set[str] = set()
        for given, tensor in weights:
            for name, values in self._converted(given, tensor).items():
                own = self._own[name]
                if values.shape != own.shape:
                    shapes = f"{tuple(values.shape)}, but the model's has {tuple(own.shape)}"
                    raise ValueError(f"cannot load {name}: it has the shape {shapes}")
                names, (own, values) = self._names[id(own)], _on_this_rank(own, values)
                if len(names) > 1 and name in filled and not torch.equal(values.to(own), own):
                    tied = " and ".join(names)
                    raise ValueError(
                        f"{tied} differ, but tie_word_embeddings says that they are one"
                    )
                own.copy_(values)
                filled.update(names)
        self._filled |= filled
        return filled

    def _converted(self, given: str, tensor: Tensor) -> dict[str, Tensor]:
        prefix = self._model.base_model_prefix
        name, pattern = loading.rename_source_key(
            given, self._renamings, self._converters, prefix, self._own
        )
        if name not in self._own:
            if given in self._own:
                return {given: tensor}
            self._pass_over(given)
            return {}
        if pattern is None:
            self.waiting.pop(name, None)
            return {name: tensor}
        parts = self.waiting.setdefault(name, {})
        parts[given] = pattern, tensor.clone()  # a sender reuses its buffer
        if sum(part.numel() for _, part in parts.values()) < self._own[name].numel():
            return {}
        del self.waiting[name]
        converter = copy.deepcopy(next(c for c in self._converters if pattern in c.source_patterns))
        for source in sorted(parts, key=loading.dot_natural_key):
            converter.add_tensor(name, source, *parts[source])
        made = converter.convert(name, model=self._model, config=self._model.config)
        return {key: each[0] if isinstance(each, list) else each for key, each in made.items()}

    def _pass_over(self, name: str) -> None:
        expected = self._model._keys_to_ignore_on_load_unexpected or ()
        known = name in self._unused or any(re.search(pattern, name) for pattern in expected)
        if self.strict and not known:
            raise ValueError(f"cannot load {name}: {type(self._model).__name__} has no such weight")
        self._unused.add(name)


def _on_this_rank(own: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Return the parts of both that this rank holds. Every rank is given all of the values."""
    if not sharded.is_sharded(own):
        return own, values
    from torch.distributed.tensor import distribute_tensor

    cut = distribute_tensor(values.detach(), own.device_mesh, own.placements, src_data_rank=None)  # type: ignore[attr-defined]
    return own.to_local(), cut.to_local()  # type: ignore[attr-defined]
