"""Seeing the matmuls that really run, below the level of Python forms.

This shares nothing with detection: it follows storage, not graphs, and sees the dispatcher's ops.
So a view, a slice or a cast of a weight, an `autograd.Function` and a recomputation all show.
"""

import threading
import weakref
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.fx.traceback
from torch import Tensor, nn

from fxprecision._torch import autograd, dispatcher, dynamo_hints
from fxprecision._torch.dispatcher import OpOverload
from fxprecision.aliases import Args, Function, Kwargs
from fxprecision.body import custom_op, table
from fxprecision.ir import dtypes
from fxprecision.ir.spec import Spec, decode
from fxprecision.kernels import dispatch
from fxprecision.kernels.body import choice
from fxprecision.passes.graph.view import owners_in, tensor_at
from fxprecision.semantics import annotation

# The positions of the two factors.
_MATMULS = {
    **dict.fromkeys(("mm", "bmm", "mv", "_int_mm", "_scaled_mm", "matmul"), (0, 1)),
    **dict.fromkeys(("addmm", "baddbmm", "addbmm", "addmv", "_addmm_activation"), (1, 2)),
}
_LINEARS = ("linear", "_linear_pointwise", "_weight_int8pack_mm")  # the weight is [N, K]
_COPIES = ("_to_copy", "to", "clone", "contiguous", "cat", "stack", "constant_pad_nd", "copy")
_PICKS = ("topk", "sort", "argsort", "max", "argmax", "gather", "multinomial")
_RECENT = 4  # matmuls that one activation is traced back to


@dataclass(eq=False)
class Use:
    """All the matmuls of one weight that ran outside our ops."""

    shape: tuple[int, int]  # outputs, hidden size
    dtype: torch.dtype
    line: str
    marked: str | None
    reached: set[str] = field(default_factory=set)  # the kinds of call that its results met
    on_torchs_kernel: str | None = None  # the line of one that ran outside the body too


class Held(NamedTuple):
    """A range of bytes in a storage that is a weight, or was made from one."""

    name: str
    start: int
    stop: int
    hidden_stride: int | None  # in the weight's own storage: that of its last axis


class Observer(dispatcher.TorchDispatchMode):
    """A dispatch mode that notes each matmul of one of the model's weights.

    Compiled code stays compiled under it, and shows the library calls that it makes.
    """

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __init__(self, model: nn.Module, hidden_sizes: dict[str, int]) -> None:
        super().__init__()
        self._model, self._hidden = model, dict(hidden_sizes)
        self.weights: dict[str, tuple[int, ...]] = {}
        self.uses: dict[str, Use] = {}
        self.ours: list[tuple[str | None, tuple[int, ...], Spec, list[str]]] = []
        self.called: set[str] = set()  # ops, and the functions that contracts name
        self.body_calls, self.body_kernels = Counter[str](), set[str]()
        self._held = weakref.WeakKeyDictionary[torch.UntypedStorage, list[Held]]()
        self._results = weakref.WeakKeyDictionary[torch.UntypedStorage, list[Use]]()
        self._learn()

    def _learn(self) -> None:
        """Note where each weight is stored.

        FSDP and offloading swap parameters in, so this is done again whenever an unknown one is
        met.
        """
        for owners in owners_in(self._model).values():
            tensor, name = tensor_at(owners[0]), owners[0].name
            self.weights[name], shard = tuple(tensor.shape), dispatcher.local_shard(tensor)
            if (storage := _storage(shard)) is not None and shard.dim():
                start = int(shard.storage_offset()) * shard.itemsize
                stride = shard.stride(-1) if shard.dim() == 2 else None
                held = Held(name, start, start + shard.numel() * shard.itemsize, stride)
                others = [h for h in self._held.get(storage, ()) if h.name != name]
                self._held[storage] = [*others, held]

    def source_of(self, tensor: Tensor) -> Held | None:
        if (storage := _storage(tensor)) is None:
            return None
        if storage not in self._held and isinstance(tensor, nn.Parameter):
            self._learn()
            self._held.setdefault(storage, [])
        at = tensor.storage_offset() * tensor.itemsize
        return next((h for h in self._held.get(storage, ()) if h.start <= at < h.stop), None)

    def __torch_dispatch__(
        self, func: OpOverload, types: Sequence[type], args: Args, kwargs: Kwargs
    ) -> Any:
        full = dispatcher.op_name(func) or ""
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented  # it comes back with its shards
        namespace, _, name = full.partition("::")
        self.called.add(full.removeprefix("aten::"))
        in_body = full == "fxprecision::body"
        if namespace == "fxprecision" and not in_body:
            return self._run_ours(func, name, args, kwargs)
        result = func(*args, **kwargs)
        if in_body:  # from here on it counts as the op that it stands for
            func, kernel, _, args, _ = custom_op.decode(*args)
            name, row, _ = table.info_of(func)
            if kernel != custom_op.AS_IS and row is not table.ELEMENTWISE:
                self.body_calls[row.name] += 1  # type: ignore[union-attr]
                self.body_kernels.add(choice.kernels_for(kernel, result[0].device).name)
        tensors, made = _tensors_in(args), _tensors_in([result])
        name = name.removesuffix("_")
        if name in _MATMULS or name in _LINEARS:
            self._note_matmul(name, args, made[0], in_body)
        elif "attention" in name or "scaled_dot_product" in name:
            for use in (use for tensor in tensors for use in self._uses_behind(tensor)):
                use.reached.add("matmul")
        elif made and tensors:
            self._follow(name, torch.Tag.pointwise in getattr(func, "tags", ()), tensors, made)
        return result

    def _run_ours(self, func: Function, name: str, args: Args, kwargs: Kwargs) -> Any:
        with dispatch.observed() as served:
            result = func(*args, **kwargs)
        if name == "scan":
            self.body_calls[name] += 1
        elif name in ("linear", "route", "token_stats", "token_stats_across", "total_log_prob"):
            spec = decode(next(arg for arg in args if isinstance(arg, str)))
            kernels = [call.kernel for call in served if call.thread == threading.get_ident()]
            self.note_ours(args[1], spec, kernels[:1])
            for use in self._uses_behind(args[0]):
                use.reached.add("matmul")
        return result

    def note_ours(self, weight: Tensor, spec: Spec, kernels: list[str]) -> None:
        if spec.role != "grad":
            held = self.source_of(weight)
            self.ours.append((held and held.name, tuple(weight.shape), spec, kernels))

    def _uses_behind(self, tensor: Tensor) -> list[Use]:
        storage = _storage(tensor)
        return [] if storage is None else self._results.get(storage, [])

    def _note_matmul(self, name: str, args: Args, result: Tensor, in_body: bool) -> None:
        left, right = (args[i] for i in _MATMULS.get(name, (0, 1)))
        axes = (-1, -1 if name in _LINEARS or right.dim() == 1 else -2)
        sources = [self.source_of(left), self.source_of(right)]
        for use in (*self._uses_behind(left), *self._uses_behind(right)):
            use.reached.add("matmul" if "softmax" not in use.reached else "matmul after softmax")
        if (storage := _storage(result)) is not None:
            self._results.pop(storage, None)
        if sum(source is not None for source in sources) != 1 or result.dtype == torch.float64:
            return  # of two activations or two weights, or a reader's own
        side = int(sources[0] is None)
        held, factor, axis = sources[side], (left, right)[side], axes[side]
        assert held is not None
        depth = factor.shape[axis]
        is_a_matrix = factor.dim() >= 2 and len(self.weights[held.name]) <= 2
        if not is_a_matrix or not self._is_forward(held, factor, axis):
            return
        if held.name not in self.uses:
            file, line = dynamo_hints.user_line()
            marked = torch.fx.traceback.get_current_meta().get("custom", {}).get(annotation.KEY)
            size = torch.Size(self.weights[held.name]).numel()
            self.uses[held.name] = Use(
                (size // max(1, depth), depth), result.dtype, f"{file}:{line}", marked
            )
        if not in_body and self.uses[held.name].on_torchs_kernel is None:
            self.uses[held.name].on_torchs_kernel = ":".join(map(str, dynamo_hints.user_line()))
        if storage is not None:
            self._results[storage] = [self.uses[held.name]]

    def _is_forward(self, held: Held, factor: Tensor, axis: int) -> bool:
        """Whether the matmul sums over the weight's hidden axis, as no backward one does."""
        shape, depth = self.weights[held.name], factor.shape[axis]
        if held.name not in self._hidden and not autograd.in_backward():
            self._hidden[held.name] = depth
        if (hidden := self._hidden.get(held.name)) is None:
            return False
        if held.hidden_stride is None or 1 in factor.shape[-2:]:
            square = len(set(shape)) < len(shape)
            return depth == hidden and not (square and autograd.in_backward())
        along_last = factor.stride(axis) == held.hidden_stride
        return along_last == (shape[-1] == hidden) and depth <= hidden

    def _follow(
        self, name: str, pointwise: bool, tensors: list[Tensor], made: list[Tensor]
    ) -> None:
        result, storage = made[0], _storage(made[0])
        if storage is None or (name != "copy" and any(_storage(t) is storage for t in tensors)):
            return  # a view, or a write, is found through its storage
        if (name in _COPIES or pointwise) and result.dtype in dtypes.FLOATS:
            whole = [t for t in tensors if name in _COPIES or t.shape == result.shape]
            sources = [(t.numel(), held) for t in whole if t.dim() and (held := self.source_of(t))]
            if sources and storage not in self._held:
                self._held[storage] = [Held(max(sources)[1].name, 0, storage.nbytes(), None)]
                return
        elif name == "_local_scalar_dense" or not self._results:
            return
        uses = []
        for tensor in tensors:
            for use in self._uses_behind(tensor):
                if "softmax" in name and "backward" not in name:
                    use.reached.add("softmax")
                if _is_spread(tensor):  # one score for many choices, as in sparse attention
                    use.reached.add("spread")
                if name in _PICKS and tensor is tensors[0]:
                    use.reached.add(name if "spread" not in use.reached else "pick after spread")
                elif result.numel() == tensor.numel() or name in ("cat", "stack"):
                    uses.append(use)
        if uses and result.is_floating_point():
            self._results[storage] = list(dict.fromkeys(uses))[-_RECENT:]


def _tensors_in(values: Sequence[object]) -> list[Tensor]:
    opened = (value if isinstance(value, tuple | list) else [value] for value in values)
    return [item for items in opened for item in items if isinstance(item, Tensor)]


def _is_spread(tensor: Tensor) -> bool:
    return any(size > 1 and not tensor.stride(axis) for axis, size in enumerate(tensor.shape))


def _storage(tensor: Tensor) -> torch.UntypedStorage | None:
    plain = tensor.layout == torch.strided and not dispatcher.is_wrapper(tensor)
    return tensor.untyped_storage() if plain and not tensor.is_nested else None
