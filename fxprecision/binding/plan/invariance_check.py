"""Trying a decoder under its new binding, since safe ops do not make a model invariant.

A layer may use another algorithm for decoding than for prefill, or count padding as positions.
"""

import contextlib
import inspect
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fxprecision._torch import nn_modules, patches
from fxprecision.aliases import PreTrainedModel
from fxprecision.binding.plan import body_plan, ranks
from fxprecision.binding.runtime import wrapper
from fxprecision.binding.runtime.body_parts import BodyState
from fxprecision.body import differences, recurrent, rotary
from fxprecision.kernels import dispatch
from fxprecision.ops import sharded
from fxprecision.passes.context import Context
from fxprecision.passes.graph import nodes
from fxprecision.report.sites import RANDOM, Finding, merged
from fxprecision.semantics.orders import CACHES
from fxprecision.tracing import recording

_PROMPT, _STEPS, _PADDING = 9, 2, 3
_DECODING = "decoding and prefill give other bits here, as they do in a recurrent layer"
_PADDED = "its result depends on padding, or on the other rows of the batch"
_RING = (
    "on a GPU, attention keeps its bits only if the keys lie in the order of their positions. If "
    "this model's cache is a ring buffer, give the body's rule compute_dtype: float64"
)
_log = logging.getLogger("fxprecision")


def cache_argument(model: nn.Module) -> str:
    """Return the name under which a model takes and returns its KV cache, or "" if it has none."""
    taken = inspect.signature(nn_modules.without_peft(model).forward).parameters
    return next((name for name in reversed(CACHES) if name in taken), "")


def findings_of(model: nn.Module, planned: wrapper.Planned, run: Context) -> list[str]:
    """Add to the run's `body` what a trial shows, and return a line for each such finding.

    The model's parts learn of all its findings, so that they do not warn of them again.
    """
    parts = [binding.body for _, binding in planned if binding.body is not None]
    if not parts or (body := run.body) is None:
        return []
    record = parts[0].record
    record.told |= {finding.key(): finding for finding in body.findings}
    record.lasting |= {f.key(): f for f in body.findings if f.op.startswith("fxprecision::")}
    known, found = set(record.told), merged(ranks.findings_in(planned))
    fixed = all(finding.why == RANDOM for finding in body.findings)  # the trial has no dropout
    if fixed and all(part.kernel for part in parts) and _is_a_decoder(model):
        found += [] if _splits_sequences(run) else _tried(model, planned, record)
    record.lasting |= {finding.key(): finding for finding in found}
    # An op that only decoding runs has warned of itself.
    body.findings += [*(f for key, f in record.told.items() if key not in known), *found]
    body.tried = record.tried
    lines = [*map(str, found), *(rotary.limit(p.path, p.longest) for p in parts if p.longest)]
    keeps_state = any(buffer.dim() >= 3 for buffer in model.buffers())  # as a cache of its own
    unproved = body.kernel == dispatch.TRITON and keeps_state and not record.tried
    return lines + [_RING] * (unproved and not _is_a_decoder(model))


def _splits_sequences(run: Context) -> bool:
    """Under sequence parallelism, a length that the ranks cannot share evenly may hang them."""
    values: list[Any] = [nodes.value_of(n) for n in run.graphs[0].nodes if n.op != "placeholder"]
    placed = [value for value in values if sharded.is_sharded(value) and value.dim() == 3]
    return any(sharded.is_cut(each, 1) for value in placed for each in value.placements)


def _is_a_decoder(model: PreTrainedModel) -> bool:
    if getattr(model, "main_input_name", None) != "input_ids":
        return False
    on_meta = all(p.is_meta for p in model.parameters())
    return hasattr(model, "can_generate") and body_plan.is_causal(model) and not on_meta


def _per_token(model: PreTrainedModel) -> nn.Module:
    """Return the model, or its layers if its head may pool the tokens, as a classifier's does."""
    return model if model.can_generate() else nn_modules.without_peft(model).base_model


def _tried(model: nn.Module, planned: wrapper.Planned, record: BodyState) -> list[Finding]:
    ids = recording.example_inputs(model, (), None)[1]["input_ids"]
    ids = torch.cat([ids, ids.flip(1)], 1)[:, : _PROMPT + _STEPS + 1]
    for decode in [_with_a_cache] * bool(cache_argument(model)) + [_with_generate]:
        try:
            with (
                recording.evaluating(model),
                recording.rehearsal(model, ((), {})),
                wrapper.installed(model, planned),
                patches.stance_of_this_thread("force_eager"),
            ):
                found = _compared(model, ids, decode, record)
                record.tried = True
                return found
        except Exception as error:  # the model's own code, on inputs that it was never promised
            if isinstance(error, Warning):
                raise
            _log.debug("no trial of the body", exc_info=True)
    return []


def _with_a_cache(model: nn.Module, ids: Tensor) -> Tensor:
    name, cache = cache_argument(model), None
    # Some recurrent layers forget their state when they are given several more tokens.
    prompt = [_PROMPT - _PADDING, _PADDING] if recurrent.files_of(model) else [_PROMPT]
    for part in ids[:, :-1].split([*prompt, *[1] * _STEPS], 1):
        cache = getattr(model(input_ids=part, use_cache=True, **{name: cache}), name)
    return ids


def _with_generate(model: PreTrainedModel, ids: Tensor) -> Tensor:
    """For a model that hands its state on in a way of its own, as RWKV does."""
    prompt = ids[:, :_PROMPT]
    steps = dict.fromkeys(("min_new_tokens", "max_new_tokens"), _STEPS + 1)
    plain = {"num_beams": 1, "use_cache": True, "return_dict_in_generate": False}
    return model.generate(prompt, attention_mask=torch.ones_like(prompt), **steps, **plain)


def _compared(
    model: nn.Module, ids: Tensor, decode: Callable[..., Tensor], record: BodyState
) -> list[Finding]:
    """Compare a lone pass with decoding, and with a padded batch.

    `decode` takes the model and `ids` [1, T], and returns the tokens that it went through. A packed
    row and padding between turns are tried too, but those rarer uses only go into the `record`.
    """
    tried = _per_token(model)

    def events(**inputs: Tensor) -> list[differences.Event]:
        with differences.traced(model) as seen:
            tried(**inputs, use_cache=False)
        return seen

    def differing(*runs: list[differences.Event]) -> differences.Difference | None:
        """A rank that went on alone would wait for the others for ever."""
        return ranks.first_of_any(model, differences.first_difference(*runs))

    with differences.traced(model) as decoded:
        ids = decode(tried, ids)
    alone = events(input_ids=ids)
    if where := differing(decoded, alone):
        return [Finding(where.module, where.op, _DECODING)]
    padded = torch.cat([ids[:, :_PADDING], ids], 1)
    batch = torch.cat([padded, padded.flip(1)])
    mask = torch.ones_like(batch)
    mask[0, :_PADDING] = 0
    if where := differing(alone, events(input_ids=batch, attention_mask=mask)):
        return [Finding(where.module, where.op, _PADDED)]
    places = torch.cat([torch.arange(n, device=ids.device) for n in (_PADDING, ids.shape[1])])
    decoders, packed = body_plan.decoders_in(model), list[differences.Event]()
    # With spans or our masks if the model takes them, or else with its own.
    ours = [(True, True), (True, False)] * all(map(body_plan.can_be_masked, decoders))
    for record.takes_masks, record.takes_spans in [*ours, (False, False)]:
        with contextlib.suppress(TypeError, ValueError, RuntimeError, AttributeError, LookupError):
            packed = events(input_ids=padded, position_ids=places[None])
            if not (where := differing(alone, packed)):
                break
    record.mixes_packed = where and f"{where.op} in {where.module}"
    mask = (torch.arange(padded.shape[1], device=ids.device) // _PADDING != 1).long()[None]
    hole = differing(alone, events(input_ids=padded, attention_mask=mask))
    record.counts_holes = hole and f"{hole.op} in {hole.module}"
    # A sparse attention keeps all of so few keys. With more, it chooses among the whole row's.
    sparse = _keeping_all(alone, ids.shape[1]) & _keeping_all(packed, padded.shape[1])
    if sparse and where is None:
        record.mixes_packed = f"its choice of keys in {min(sparse)}"
    return []


def _keeping_all(events: list[differences.Event], tokens: int) -> set[str]:
    """Return the modules whose top-k has as many results as there are tokens."""
    return {each.stack[-1] for each in events if each.op == "aten::topk" and each.width == tokens}
