"""The hosted model: building it, running an engine's step on it, and proving its bits."""

import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel, cache_utils

from fxprecision.binding import handle
from fxprecision.binding.body_trial import cache_argument
from fxprecision.body import rotary
from fxprecision.engines.hosted.pages import PagedLayer, Pages, Pass, Request, grouped
from fxprecision.engines.hosted.weights import Weights
from fxprecision.engines.settings import setup_of
from fxprecision.errors import CoverageError, PrecisionWarning, first_line
from fxprecision.policy.model import Policy
from fxprecision.report.bound import bindings_in
from fxprecision.report.tables import Report

_PLAIN_LAYERS = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)
# For the proof: the new tokens of two sequences in each step, and their blocks of 4 tokens.
_STEPS, _TABLE = ((9, 2), (1, 5), (1, 1)), [[5, 1, 3], [4, 2, 0]]


class KeysAndValues(NamedTuple):
    """What one layer caches for a token."""

    heads: int
    key_width: int
    value_width: int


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

    def bind(self, policy: Policy, longest: int) -> Report:
        """Apply the policy to the loaded model, for sequences of up to `longest` tokens.

        The report's notes have all that `apply` warns of, and the setup that a trainer must share.

        Raises:
            CoverageError: Unless the model gives an engine the bits that it gives a trainer.
        """
        if names := self.weights.left_out():  # an engine looks only for missing parameters
            raise CoverageError(f"the checkpoint lacks {name}" for name in names[:8])
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", PrecisionWarning)
            report = handle.bind(self.model, (), None, policy, convert_weights=False).report
        assert report.body is not None
        findings = [*map(str, report.body.findings), *self._beyond_rotary(longest)]
        parts = [binding.body for _, binding in bindings_in(self.model) if binding.body]
        left_out = [part.path or "the model" for part in parts if part.kernel is None]
        findings += [f"the rule for the body leaves out {path}" for path in left_out[:1]]
        if findings := findings or self._disagreements():
            raise CoverageError(findings)
        said = (str(each.message).removeprefix("fxprecision: ") for each in caught)
        report.notes += [note for note in dict.fromkeys(said) if note not in report.notes]
        report.notes.append(f"these are the bits of a trainer with {setup_of(self.model)}")
        self.weights.strict = True
        return report

    def _beyond_rotary(self, longest: int) -> list[str]:
        return [
            f"{path} is not invariant beyond {most} tokens: {rotary.RESCALES}; set the engine's "
            f"max_model_len to {most} or less"
            for path, module in self.model.named_modules()
            if (most := rotary.rescales_beyond(module)) is not None and longest > most
        ]

    @torch.no_grad()
    def _disagreements(self) -> list[str]:
        """Compare two sequences that are served together, in steps, with a lone pass over each."""
        lengths = [sum(each) for each in zip(*_STEPS, strict=True)]
        ids = (self._zeros(sum(lengths))[0] + 7).cumsum(0) % self.model.config.vocab_size
        sequences = ids.split(lengths)
        try:
            served = self._served(sequences)
        except Exception as error:  # the model's own code, on a cache that it was never promised
            return [f"the model cannot run on a paged cache ({first_line(error)})"]
        for sequence, got in zip(sequences, served, strict=True):
            if not torch.equal(
                got, self.model(input_ids=sequence[None], use_cache=False).logits[0]
            ):
                return ["its logits in a served batch are not those of a trainer's pass"]
        return []

    def _served(self, sequences: tuple[Tensor, ...]) -> list[Tensor]:
        table, dtype = torch.tensor(_TABLE, device=self.model.device), self.model.config.dtype
        shapes = [kept and (6, 4, kept.heads, sum(kept[1:])) for kept in self.layers]
        blocks = [shape and table.new_full(shape, torch.nan, dtype=dtype) for shape in shapes]
        slots = (table[..., None] * 4 + torch.arange(4, device=table.device)).flatten(1)
        found: list[list[Tensor]] = [[], []]
        for step in _STEPS:
            done = [sum(map(len, each)) for each in found]
            requests = [Request(done[row], step[row], sum(step[:row]), row) for row in (0, 1)]
            ids, own = (
                torch.cat([rows[r.row][r.cached : r.cached + r.new] for r in requests])
                for rows in (sequences, slots)
            )
            pages = [None if each is None else Pages(each, table, own) for each in blocks]
            logits = self.logits(self.hidden_states(ids, requests, pages))
            for parts, part in zip(found, logits.split(list(step)), strict=True):
                parts.append(part)
        return [torch.cat(parts) for parts in found]
