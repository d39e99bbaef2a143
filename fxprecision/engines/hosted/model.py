"""The hosted model: building it, loading its weights, and running an engine's step on it."""

import copy
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel, cache_utils
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from fxprecision.binding.plan.invariance_check import cache_argument
from fxprecision.engines.hosted.pages import PagedLayer, Pages, Pass, Request, grouped
from fxprecision.errors import CoverageError
from fxprecision.patching import replaced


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
                names = self._names[id(own)]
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


_PLAIN_LAYERS = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)


class KeysAndValues(NamedTuple):
    """What one layer caches for a token."""

    heads: int
    key_width: int
    value_width: int

    def shape(self) -> tuple[int, int]:
        return self.heads, self.key_width + self.value_width


def blank(
    auto: type[AutoModelForCausalLM],
    config: PreTrainedConfig,
    device: torch.device,
    **options: object,
) -> PreTrainedModel:
    """Return the model that `auto.from_pretrained` would give, on `device` and all zeros.

    As for a trainer, buffers such as the rotary frequencies are computed on the CPU.
    """
    with torch.device("meta"):
        shape = auto.from_config(config, **options)
    options.pop("trust_remote_code", None)
    with torch.device("cpu"):
        state = {
            name: torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)
            for name, tensor in shape.state_dict().items()
            if name not in shape.all_tied_weights_keys
        }
        model = type(shape).from_pretrained(None, config=config, state_dict=state, **options)
    for tensor in model.state_dict(keep_vars=True).values():
        tensor.data = torch.zeros(tensor.shape, dtype=tensor.dtype, device=device)
    return model.to(device).requires_grad_(False)


class Hosted:
    """A causal language model of transformers, with the calls that an engine makes.

    Attributes:
        weights: Loads and replaces them.
        layers: What each layer caches, or None for one that reads another layer's keys.

    Raises:
        CoverageError: If the model has a state that pages of keys and values cannot hold.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self.model, self.weights = model, Weights(model)
        self._decoder = [each for each in model.modules() if isinstance(each, PreTrainedModel)][-1]
        self._cache_name = cache_argument(self._decoder)
        with torch.no_grad():
            out = self._decoder(input_ids=self._zeros(2), use_cache=True)
        self._output = type(out)
        cache = getattr(out, self._cache_name, None)
        kinds = {type(each) for each in getattr(cache, "layers", [cache])} - set(_PLAIN_LAYERS)
        if kinds:
            held = ", ".join(sorted(kind.__name__ for kind in kinds))
            raise CoverageError(
                f"{type(model).__name__} keeps more than keys and values between tokens ({held}), "
                "as a recurrent layer or a sparse attention does"
            )
        self.layers = [self._kept_by(layer) for layer in cache.layers]  # type: ignore[union-attr]

    def _zeros(self, tokens: int) -> Tensor:
        return torch.zeros((1, tokens), dtype=torch.long, device=self.model.device)

    def _kept_by(self, layer: cache_utils.DynamicLayer) -> KeysAndValues | None:
        if not layer.is_initialized:
            return None
        keys, values, dtype = layer.keys, layer.values, self.model.config.dtype
        if keys.shape[:3] != values.shape[:3] or not keys.dtype == values.dtype == dtype:
            raise CoverageError("the model's keys and values differ in their dtype or their heads")
        return KeysAndValues(keys.shape[1], keys.shape[3], values.shape[3])

    def hidden_states(
        self, ids: Tensor, requests: list[Request], pages: list[Pages | None]
    ) -> Tensor:
        """Run one step. Returns [tokens, hidden] for `ids` [tokens]; any padding gives zeros."""
        for name in self.weights.waiting:
            raise RuntimeError(f"only some parts of {name} have been loaded")
        out = None
        for group in grouped(requests):
            batch = Pass(group, ids.device)
            cache = cache_utils.Cache(layers=[PagedLayer(each, batch) for each in pages])
            inputs = {"input_ids": ids[batch.tokens].long(), self._cache_name: cache}
            hidden = self._decoder(**inputs, attention_mask=batch.mask, use_cache=True)[0]
            out = hidden.new_zeros((len(ids), hidden.shape[-1])) if out is None else out
            out.index_copy_(0, batch.places, hidden.flatten(0, 1).index_select(0, batch.new))
        return self.without_a_cache(ids) if out is None else out

    def without_a_cache(self, ids: Tensor) -> Tensor:
        """Run each token alone, for an engine that measures memory before it has a cache."""
        return self._decoder(input_ids=ids[:, None].long(), use_cache=False)[0][:, 0]

    def logits(self, hidden: Tensor) -> Tensor:
        """Return [tokens, vocabulary] by the model's own `forward`, with its scale and softcap."""
        output = self._output(last_hidden_state=hidden[None])
        with replaced(self._decoder, "forward", lambda *_, **__: output):
            return self.model(input_ids=self._zeros(len(hidden)), use_cache=False).logits[0]
