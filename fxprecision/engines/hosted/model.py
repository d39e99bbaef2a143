"""The hosted model: building it, and running an engine's step on it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel, cache_utils

from fxprecision.binding.invariance_check import cache_argument
from fxprecision.engines.hosted.pages import PagedLayer, Pages, Pass, Request, grouped
from fxprecision.engines.hosted.weights import Weights
from fxprecision.errors import CoverageError

_PLAIN_LAYERS = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)


class KeysAndValues(NamedTuple):
    """What one layer caches for a token."""

    heads: int
    key_width: int
    value_width: int

    def shape(self) -> tuple[int, int]:
        return self.heads, self.key_width + self.value_width


def blank(auto: Any, config: Any, device: torch.device, **options: Any) -> Any:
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

    def __init__(self, model: Any) -> None:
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

    def _kept_by(self, layer: Any) -> KeysAndValues | None:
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
        attributes = vars(self._decoder)
        own = {"forward": attributes["forward"]} if "forward" in attributes else {}
        attributes["forward"] = lambda *_, **__: self._output(last_hidden_state=hidden[None])
        try:
            return self.model(input_ids=self._zeros(len(hidden)), use_cache=False).logits[0]
        finally:
            del attributes["forward"]
            attributes.update(own)
