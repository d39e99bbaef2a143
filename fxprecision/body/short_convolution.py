"""A convolution over the last few tokens, which skips padding and stops at a sequence's start.

It is a sum of fp32 products in one order, so a compiler fuses it and keeps its bits.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxprecision.aliases import Cache
from fxprecision.body import token_marks
from fxprecision.body.token_marks import Marked
from fxprecision.kernels.body.recurrence import PADDING, START, TOKEN
from fxprecision.ops import served


def _rows_at(x: Tensor, places: Tensor) -> Tensor:
    return x[torch.arange(len(x), device=x.device)[:, None], places]


def _weighed(earlier: list[Tensor], x: Tensor, conv1d: nn.Conv1d) -> Tensor:
    """Return the results of x [..., C], given the tokens before each, the oldest first."""
    dtype = torch.promote_types(x.dtype, conv1d.weight.dtype)
    wide = torch.promote_types(dtype, torch.float32)
    taps = conv1d.weight[:, 0].T.to(wide).contiguous()
    total = x.to(wide) * taps[-1]
    for i, each in enumerate(earlier):
        total = total + each.to(wide) * taps[i]
    return (total if conv1d.bias is None else total + conv1d.bias).to(dtype)


def _convolved(x: Tensor, sequences: Tensor | None, conv1d: nn.Conv1d, new: int) -> Tensor:
    """Return the results of the last `new` tokens of x [B, S, C]. `sequences` numbers theirs."""
    count = conv1d.weight.shape[2] - 1
    missing, wide = new + count - x.shape[1], torch.promote_types(x.dtype, torch.float32)
    dtype = torch.promote_types(x.dtype, conv1d.weight.dtype)
    x = F.pad(x, (0, 0, missing, 0)).contiguous().to(wide)  # its gradient is then summed in fp32
    earlier = [x[:, i : i + new] for i in range(count)]
    if sequences is not None:
        own = F.pad(sequences, (missing, 0))[..., None]
        earlier = [t.where(own[:, i : i + new] == own[:, count:], 0) for i, t in enumerate(earlier)]
    return _weighed(earlier, x[:, count:], conv1d).to(dtype)


def convolve(
    body: Marked,
    conv1d: nn.Conv1d,
    hidden_states: Tensor,
    cache: Cache | None,
    layer_idx: int,
    activation: str | None = None,
    state_idx: int = 0,
    **options: object,
) -> Tensor:
    """In the place of `causal_conv1d_forward`, from [B, C, T] to [B, C, T]."""
    from transformers.activations import ACT2FN

    x, new = hidden_states, hidden_states.shape[2]
    marks = token_marks.for_call(body, x.mT, options)
    if cache is not None:
        size = conv1d.weight.shape[2]
        x = cache.update_conv_state(x, layer_idx, state_idx=state_idx, conv_kernel_size=size)
    if served.thread.serving:
        earlier = served.earlier(x[0].T, conv1d.weight.shape[2] - 1)
        out = _weighed(list(earlier.unbind()), x.mT, conv1d)
    elif marks is None:
        out = _convolved(x.mT, None, conv1d, new)
    else:  # padding moves to the front, where it is as the zeros before a first token
        marks = F.pad(marks, (x.shape[2] - new, 0), value=TOKEN)
        real = marks != PADDING
        counts = real.cumsum(1)
        places = torch.where(real, counts + x.shape[2] - counts[:, -1:], (~real).cumsum(1)) - 1
        columns = torch.arange(x.shape[2], device=x.device).expand_as(places)
        order = torch.zeros_like(places).scatter(1, places, columns)
        x = _rows_at(x.mT.where(real[..., None], 0), order)
        sequences = (marks == START).cumsum(1).gather(1, order) * real.gather(1, order)
        own = (places[:, -new:] + new - x.shape[1]).clamp(min=0)
        out = _rows_at(_convolved(x, sequences, conv1d, new), own)
        if cache is not None:
            state = cache.get_conv_state(layer_idx, state_idx=state_idx)
            last = x.where((sequences == sequences[:, -1:])[..., None], 0)
            state.copy_(last[:, -state.shape[2] :].mT)
    return (out if activation is None else ACT2FN[activation](out)).to(hidden_states.dtype).mT
