"""One pass of a hosted model over a flat batch: what the ops of `ops.served` do."""

import contextlib
import functools
import itertools
import sys
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from fxprecision.aliases import Function, Kwargs
from fxprecision.binding.runtime import mode
from fxprecision.engines.hosted.caches import Attention, Caches, Layers, State, runs_of
from fxprecision.errors import CoverageError
from fxprecision.kernels.body import choice
from fxprecision.kernels.body.pages import Pages
from fxprecision.kernels.body.recurrence import TOKEN, Rule
from fxprecision.ops import scan, served

IMPLEMENTATION = "fxprecision"  # of attention, in transformers' registry
_MOST_SCORES = 1 << 16  # for each head, in one call of a model's own attention on several requests


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor,
    **options: object,
) -> tuple[Tensor, None]:
    """From [1, heads, T, width] to [1, T, heads, width]. The mask is each token's span."""
    if not torch.compiler.is_compiling():
        served.thread.current.meet(module, attention_mask, options)
    q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
    return served.attention(q, k, v, attention_mask)[None], None


AttentionInterface.register(IMPLEMENTATION, _attend)


class Pass:
    """Gives each call of a kind the cache of the next layer of that kind."""

    def __init__(self, layers: Layers, caches: Caches, kernel: str) -> None:
        self.layers, self._caches, self._kernel = layers, caches, kernel
        self._attended, self._convolved, self._scanned = (itertools.count() for _ in range(3))

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        served.thread.serving, served.thread.current = True, self
        try:
            yield
        finally:
            served.thread.serving, served.thread.current = False, None

    def meet(self, module: nn.Module, mask: Tensor, options: Kwargs) -> None:
        """Hear who makes the next call of attention. Compiled code does not say."""

    def attention(self, *tensors: Tensor) -> None:
        run = functools.partial(self._attention, next(self._attended))
        self._caches.outside_graphs(run, *tensors)

    def earlier(self, out: Tensor, x: Tensor, count: int) -> None:
        self._caches.outside_graphs(functools.partial(self._earlier, next(self._convolved)), out, x)

    def scan(self, *arguments: Tensor) -> None:
        run = functools.partial(self._scan, next(self._scanned), Rule(*arguments[6:]))  # type: ignore[arg-type]
        self._caches.outside_graphs(run, *arguments[:6])

    def _attention(
        self, index: int, out: Tensor, q: Tensor, k: Tensor, v: Tensor, spans: Tensor
    ) -> None:
        layer, pages, spans = self.layers.attention[index], self._caches.pages(index), spans[0, 0]
        if pages is None:
            out.zero_()
        elif layer.own is not None:
            pages.store(k, v)
            mode.with_body(self._kernel, _on_copies, (layer.own, out, q, spans, pages), {})
        else:
            q, k, v = (x if x.stride(2) == 1 else x.contiguous() for x in (q, k, v))
            kernels = choice.kernels_for(self._kernel, q.device)
            kernels.paged_attention(q, k, v, spans, layer.window, pages, layer.scale, out)

    def _earlier(self, index: int, out: Tensor, x: Tensor) -> None:
        if (states := self._caches.states(index)) is None:
            out.zero_()
            return
        for tokens, slots, marks in states.rows:
            pool, new = states.pools[-1], marks.shape[1]
            held = pool[slots].where(marks[:, :1, None] == TOKEN, 0)
            both = torch.cat([held, x[tokens].unflatten(0, marks.shape)], 1)
            pool[slots] = both[:, new:]
            windows = both[:, :-1].unfold(1, new, 1)  # [rows, count, channels, new]
            out[:, tokens].unflatten(1, marks.shape).copy_(windows.permute(1, 0, 3, 2))

    def _scan(self, index: int, rule: Rule, out: Tensor, *operands: Tensor) -> None:
        if (states := self._caches.states(index)) is None:
            out.zero_()
            return
        for tokens, slots, marks in states.rows:
            own = [x[0, tokens].unflatten(0, marks.shape) for x in operands]
            found = scan.in_place(own, states.pools[0], slots, marks, rule, self._kernel)
            out[0, tokens] = found.flatten(0, 1)


def _on_copies(own: Function, out: Tensor, q: Tensor, spans: Tensor, pages: Pages) -> None:
    """Run a model's "eager" attention, which needs each request's keys in one tensor."""
    starts, ends = pages.starts.tolist(), spans.tolist()
    for run, _ in runs_of(starts):
        new = starts[run.start + 1] - starts[run.start]
        most = max(ends[at + new - 1][1] - ends[at][0] for at in starts[run])
        for first in range(run.start, run.stop, step := max(1, _MOST_SCORES // (most * new))):
            rows = slice(first, min(first + step, run.stop))
            tokens = slice(starts[rows.start], starts[rows.stop])
            bounds = spans[tokens].view(-1, new, 2)
            keys = bounds[:, :1, 0] + torch.arange(most, device=q.device)
            seen = (keys[:, None] >= bounds[..., :1]) & (keys[:, None] < bounds[..., 1:])
            mask = q.new_zeros(seen.shape).masked_fill(~seen, torch.finfo(q.dtype).min)
            k, v = pages.gathered(rows, keys.minimum(bounds[:, -1:, 1] - 1))
            queries = q[tokens].unflatten(0, (-1, new)).transpose(1, 2)
            out[tokens] = own(queries, k, v, mask[:, None])[0].flatten(0, 1)


class Survey(Pass):
    """A first pass, which fills `layers`. `windows` has the window of each mask, by its address."""

    def __init__(self, kernel: str, eager: bool, windows: dict[int, int]) -> None:
        self.layers, self._kernel = Layers([], [], []), kernel
        self._eager, self._windows = eager, windows

    def meet(self, module: nn.Module, mask: Tensor, options: Kwargs) -> None:
        if not isinstance(mask, Tensor) or mask.data_ptr() not in self._windows:
            raise CoverageError(f"{type(module).__name__} makes a mask of its own")
        own = (
            functools.partial(_eager_attention_of(module), module, **options)
            if self._eager
            else None
        )
        self._met = self._windows[mask.data_ptr()], options.get("scaling"), own

    def attention(self, *tensors: Tensor) -> None:
        (out, _, k, v, _), (window, scale, own) = tensors, self._met
        scale = k.shape[2] ** -0.5 if scale is None else scale
        sizes = k.shape[1], k.shape[2], v.shape[2]
        self.layers.attention.append(Attention(*sizes, k.dtype, window, scale, own))
        out.zero_()

    def earlier(self, out: Tensor, x: Tensor, count: int) -> None:
        self.layers.convolutions.append(State((count, x.shape[1]), x.dtype))
        out.zero_()

    def scan(self, *arguments: Tensor) -> None:
        out, q, _, v, _, _, delta, *_ = arguments
        shape = scan.state_shape(q, v, bool(delta), self._kernel)[1:]
        self.layers.scans.append(State(shape, torch.float32))
        out.zero_()


def _eager_attention_of(module: nn.Module) -> Function:
    """transformers keeps it in the model's own file, and not in the registry."""
    files = [sys.modules.get(kind.__module__) for kind in type(module).__mro__]
    for file in files:
        if hasattr(file, "eager_attention_forward"):
            return file.eager_attention_forward  # type: ignore[union-attr]
    raise CoverageError(f"{type(module).__name__} has an eager attention that is not to be found")
