"""Running the recurrent layers of transformers on one recurrence, in prefill and decoding alike.

transformers computes them in a few functions that a kernel may replace, and copies those into each
model's file. Ours stand in for them there, and call the original outside a rule for the body.
"""

import functools
import importlib
import inspect
import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxprecision._torch import dynamo_hints
from fxprecision.aliases import Cache, Function, Kwargs
from fxprecision.body import short_convolution, token_marks
from fxprecision.body.token_marks import Marked
from fxprecision.kernels.body.recurrence import PADDING
from fxprecision.ops import served
from fxprecision.patching import patch
from fxprecision.semantics.orders import CACHES

Layer = Any  # a mixer of transformers, which has no common class


def _wide(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()


def _scan(
    body: Marked,
    operands: list[Tensor],
    state: Tensor | None,
    options: Kwargs,
    dtype: torch.dtype,
    delta: bool = False,
    normalises: bool = False,
) -> tuple[Tensor, Tensor]:
    """`operands` are q, k, v, decay and beta, as `kernels.body.recurrence` describes them."""
    if served.thread.serving:  # the engine has the state, and no caller reads this one
        return served.scan(*operands, delta, normalises, dtype), operands[2]
    tokens = operands[2]
    marks = token_marks.for_call(body, tokens, options)
    if body.marks is not None:  # to check a draft, a layer scans its tokens in several calls
        dynamo_hints.with_side_effects(body.set_marks, body.marks[:, tokens.shape[1] :])
    if state is not None and torch.is_grad_enabled():
        state = state.clone()  # the cache will write over it
    return torch.ops.fxprecision.scan(
        *operands, state, marks, delta, normalises, dtype, body.kernel
    )


def _delta_rule(
    body: Marked,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **options: object,
) -> tuple[Tensor, Tensor | None]:
    """Gated DeltaNet has a decay `g` for each head, and KDA one for each of its channels."""
    operands = [query, key, value, g if g.dim() == 4 else g[..., None], beta]
    state = None if initial_state is None else initial_state.mT
    out, state = _scan(body, operands, state, options, query.dtype, True, use_qk_l2norm_in_kernel)
    return out, state.mT if output_final_state else None


def _chunked_delta_rule(
    body: Marked,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int = 0,
    *rest: Any,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    return _delta_rule(body, query, key, value, g, beta, *rest, **options)


def _scan_with_cache(
    body: Marked, operands: list[Tensor], cache: Cache | None, layer: int, options: Kwargs
) -> Tensor:
    """A cache that may have to take a draft back gets the state after each of the last tokens."""
    dtype, tokens = operands[3].dtype, operands[2].shape[1]
    if cache is None:
        return _scan(body, operands, None, options, dtype)[0]
    state, outs, states = cache.get_recurrent_state(layer, state_idx=0), [], []
    drafted = min(cache.get_recurrent_states_to_keep(layer), tokens - 1)
    by_channel = operands[3].shape[3] > 1  # Mamba keeps its state without the axis of one value
    state = state[:, :, None] if state is not None and by_channel else state
    for part in zip(*[x.split([tokens - drafted] + [1] * drafted, 1) for x in operands]):  # noqa: B905
        out, state = _scan(body, list(part), state, options, dtype)
        outs.append(out)
        states.append(state[:, :, 0] if by_channel else state)
    cache.update_recurrent_state(states if drafted else states[0], layer)
    return torch.cat(outs, 1) if drafted else outs[0]


def _mamba2(
    body: Marked,
    module: Layer,
    hidden_states: Tensor,
    B: Tensor,
    C: Tensor,
    dt: Tensor,
    cache: Cache | None,
    **options: object,
) -> Tensor:
    """All are [batch, tokens, width]. As in training, decoding too clamps the time step."""
    x = hidden_states.unflatten(2, (module.num_heads, -1))
    q, k = C.unflatten(2, (module.n_groups, -1)), B.unflatten(2, (module.n_groups, -1))
    step = F.softplus(_wide(dt) + module.dt_bias).clamp(*module.time_step_limit)
    decay = (step * -_wide(module.A_log).exp())[..., None]
    out = _scan_with_cache(body, [q, k, x, decay, step], cache, module.layer_idx, options)
    return (out + x * _wide(module.D)[:, None]).flatten(2)


def _mamba(
    body: Marked,
    module: Layer,
    hidden_states: Tensor,
    time_step: Tensor,
    B: Tensor,
    C: Tensor,
    gate: Tensor,
    cache: Cache | None,
    **options: object,
) -> Tensor:
    """B and C are [batch, tokens, N], and the others and the result [batch, channels, tokens]."""
    x, step, bias = hidden_states.mT, _wide(time_step.mT.contiguous()), module.dt_proj.bias
    step = F.softplus(step if bias is None else step + bias)
    decay = step[..., None] * -_wide(module.A_log).exp()
    operands = [C[:, :, None], B[:, :, None], x[..., None], decay, step]
    out = _scan_with_cache(body, operands, cache, module.layer_idx, options)[..., 0]
    return (out + x * _wide(module.D)).mT * F.silu(gate)


def _lightning(
    body: Marked,
    self: Layer,
    hidden_states: Tensor,
    position_embeddings: object,
    attention_mask: Tensor | None,
    cache: Cache | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """Lightning attention has no function of its own, so this is its whole `forward`."""
    cache = options.get("past_key_values") if cache is None else cache
    x = _without_padding(body, hidden_states, attention_mask)
    q, k, v = self.act_fn(self.qkv_proj(x)).unflatten(2, (-1, 3, self.head_dim)).unbind(3)
    decay = -_wide(self.slope_rate).view(-1, 1).expand(*v.shape[:3], 1)
    state = None if cache is None else cache.get_linear_cache(self.layer_idx)
    operands = [q, k, v, decay, torch.ones_like(decay[..., 0])]
    out, state = _scan(body, operands, None if state is None else state.mT, options, v.dtype)
    if cache is not None:
        cache.set_linear_cache(self.layer_idx, state.mT)
    return self.out_proj(F.sigmoid(self.output_gate(x)) * self.norm(out.flatten(2))), state.mT


def _without_padding(body: Marked, hidden_states: Tensor, attention_mask: Tensor | None) -> Tensor:
    """Every such layer begins with this call, which is where we learn its marks."""
    marks = attention_mask
    if marks is not None and marks.dtype != torch.int8:
        marks = token_marks.of(marks != 0, None)
    dynamo_hints.with_side_effects(body.set_marks, marks)
    return hidden_states if marks is None else hidden_states.where(marks[..., None] != PADDING, 0)


def _masking(original: Function, /, hidden_states: Tensor, attention_mask: Tensor | None) -> Tensor:
    """A layer that the rule leaves out may still get marks, and must not multiply by them."""
    if (body := token_marks.active()) is not None:
        return _without_padding(body, hidden_states, attention_mask)
    if attention_mask is not None and attention_mask.dtype == torch.int8:
        return original(hidden_states, attention_mask != PADDING)
    return original(hidden_states, attention_mask)


def _marks(
    body: Marked, config: object, inputs_embeds: Tensor, attention_mask: object, **rest: Any
) -> Tensor | None:
    """transformers gives these layers no mask for a lone token, and none from a 4-D mask."""
    caches = [rest[name] for name in CACHES if rest.get(name) is not None]
    past = caches[0].get_seq_length() if caches and getattr(attention_mask, "ndim", 0) == 4 else 0
    return token_marks.from_mask(attention_mask, inputs_embeds.shape[1], past)


def _unfused(body: Marked, *args: object, **kwargs: object) -> None:
    """None tells a layer that no kernel takes all of it at once."""


def _standing_in(ours: Function) -> Function:
    def around(original: Function, /, *args: object, **kwargs: object) -> Any:
        body = token_marks.active()
        return original(*args, **kwargs) if body is None else ours(body, *args, **kwargs)

    around.__signature__ = inspect.signature(ours)  # type: ignore[attr-defined]
    dynamo_hints.pass_through(around)
    return around


dynamo_hints.pass_through(_masking)
_LIGHTNING = _standing_in(_lightning)
_FUNCTIONS = {
    "torch_chunk_gated_delta_rule": _standing_in(_chunked_delta_rule),
    "torch_recurrent_gated_delta_rule": _standing_in(_delta_rule),
    "chunk_kimi_delta_attention": _standing_in(_chunked_delta_rule),
    "recurrent_kimi_delta_attention": _standing_in(_delta_rule),
    "mamba2_scan_forward": _standing_in(_mamba2),
    "mamba2_split_conv1d_scan_combined": _standing_in(_unfused),
    "mamba_scan_forward": _standing_in(_mamba),
    "mamba_inner_fn": _standing_in(_unfused),
    "causal_conv1d_forward": _standing_in(short_convolution.convolve),
    "apply_mask_to_padding_states": _masking,
    "create_recurrent_attention_mask": _standing_in(_marks),
}


def _by_place(function: Function) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]


def _replace(owner: object, name: str, around: Function) -> None:
    """Another function of the same name stays as it is, and the trial in `apply` judges it."""
    if callable(original := getattr(owner, name, None)):
        pairs = zip(_by_place(around)[1:], _by_place(original), strict=False)
        if all(ours == theirs or {ours, theirs} <= set(CACHES) for ours, theirs in pairs):
            patch(owner, name, around)


def files_of(model: nn.Module) -> list[str]:
    """Return the Python modules of a model's code in which there is a function to stand in for."""
    names = {base.__module__ for kind in set(map(type, model.modules())) for base in kind.__mro__}
    return sorted(n for n in names if _FUNCTIONS.keys() & dir(sys.modules.get(n)))


@functools.cache
def cover(name: str) -> None:
    """Put the stand-ins into one of those modules."""
    file = importlib.import_module(name)
    for function, around in _FUNCTIONS.items():
        _replace(file, function, around)
    for kind in [value for value in vars(file).values() if isinstance(value, type)]:
        if {"get_slope_rate", "decay_factors", "forward"} <= vars(kind).keys():
            _replace(kind, "forward", _LIGHTNING)
