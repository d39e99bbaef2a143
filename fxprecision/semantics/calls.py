"""The many forms of a torch call, reduced to one. Graph nodes and eager calls share it.

Dynamo traces this module when it compiles a bound model, so it keeps to plain Python.
"""

import functools
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxprecision._torch import dispatcher, dynamo_hints
from fxprecision.aliases import Args, Function, Kwargs


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# They ask about a tensor, or about its gradient, and make no value from it.
QUERIES = words("""size dim shape dtype device ndim numel nelement stride is_floating_point len
    is_cuda is_cpu is_meta is_contiguous requires_grad layout sym_size data_ptr element_size
    is_nested is_sparse is_leaf grad_fn placements device_mesh get_device hash _base
    sym_numel sym_stride storage_offset untyped_storage itemsize nbytes is_complex _version
    backward grad register_hook retain_grad""")
CASTS = words("to type type_as float double half bfloat16 _to_copy convert_element_type")
RESHAPES = words("view reshape flatten unflatten squeeze unsqueeze view_as reshape_as")
TRANSPOSES = words("t T mT transpose permute swapaxes swapdims movedim moveaxis")
COPIES = words("clone contiguous")
SPREADS = words("expand expand_as repeat repeat_interleave broadcast_to tile")
PLACEMENTS = words("to_local redistribute full_tensor from_local")
VIEWS = (RESHAPES | TRANSPOSES | COPIES | SPREADS | PLACEMENTS) | words(
    """getitem detach data narrow select slice index index_select alias move cpu cuda
    split split_with_sizes tensor_split chunk unbind with_gradient_of"""
)
JOINS = words("cat stack vstack hstack pad")
STEPS = words("""add sub rsub mul div neg tanh clamp clamp_min clamp_max hardtanh masked_fill
    where nan_to_num""")
SCORINGS = words("""sigmoid softmax log_softmax logsigmoid softplus gumbel_softmax sqrt rsqrt exp
    log log1p abs pow square relu silu gelu reciprocal maximum minimum normalize dropout
    layer_norm rms_norm""")
REDUCTIONS = words("sum mean amax amin norm vector_norm logsumexp std var")
SELECTIONS = words("topk max sort argmax argsort multinomial")
GATHERS = words("gather take_along_dim")
SCATTERS = words("""scatter scatter_add scatter_reduce index_add index_copy index_put setitem
    copy masked_scatter""")
LIKES = words("zeros_like ones_like full_like empty_like rand_like randn_like")
NEWS = words("new_zeros new_ones new_full new_empty new_tensor")
RANDOMS = words("rand randn rand_like randn_like normal uniform exponential bernoulli")
GEMMS = words("""linear matmul mm addmm bmm baddbmm mv einsum tensordot conv1d conv2d grouped_mm
    _grouped_mm _scaled_mm scaled_dot_product_attention embedding_bag inner addmv
    linear_cross_entropy""")
LOSSES = words("""cross_entropy nll_loss kl_div mse_loss l1_loss smooth_l1_loss huber_loss
    binary_cross_entropy binary_cross_entropy_with_logits""")
# They write a Python number into a tensor, and raise if its dtype cannot hold it.
FILLS = words("masked_fill where full full_like new_full fill setitem scatter index_fill pad")

_SYNONYMS = {
    "truediv": "div",
    "true_divide": "div",
    "divide": "div",
    "multiply": "mul",
    "subtract": "sub",
    "clip": "clamp",
    "numpy_T": "T",
    "_softmax": "softmax",
    "_log_softmax": "log_softmax",
    "log_sigmoid": "logsigmoid",
    "special_expit": "sigmoid",
    "special_logsumexp": "logsumexp",
    "linalg_vector_norm": "vector_norm",
    "linalg_norm": "norm",
    "linalg_matmul": "matmul",
    "concat": "cat",
    "concatenate": "cat",
    "cross_entropy_loss": "cross_entropy",
    "nll_loss_nd": "nll_loss",
    "_unsafe_view": "view",
    "invert": "logical_not",
    "bitwise_not": "logical_not",
    "prim_to_local": "to_local",
    "prim_from_local": "from_local",
    "prim_redistribute": "redistribute",
}
_IN_PLACE = {"iadd": "add", "isub": "sub", "imul": "mul", "itruediv": "div", "idiv": "div"}
_METHOD_DTYPES = {
    "float": torch.float32,
    "double": torch.float64,
    "half": torch.float16,
    "bfloat16": torch.bfloat16,
}
_TYPE_NAMES = {"Float": "float", "Double": "double", "Half": "half", "BFloat16": "bfloat16"}

TensorOf = Callable[[object], Tensor | None]  # a value's tensor, or a fake tensor with its metadata


class Call(NamedTuple):
    """A call under its one name. A registered op outside ATen is named `namespace::op`."""

    name: str
    args: Args
    kwargs: Kwargs
    in_place: bool = False


@functools.lru_cache(maxsize=4096)
def _canonical_name(target: Any) -> str:
    """Return the one name of `target`, then `_` if it works in place and else a space."""
    if isinstance(target, types.FunctionType) and "_fxprecision_call" in vars(target):
        return vars(target)["_fxprecision_call"] + " "  # a function that a contract names
    if (op := dispatcher.op_name(target)) and not op.startswith(("aten::", "prims::")):
        return op + " "
    name = target if isinstance(target, str) else getattr(target, "__name__", "")
    name = target.__self__.__name__ if name == "__get__" else name.split(".")[0]
    name = name[2:-2] if name.startswith("__") else name
    in_place = name in _IN_PLACE or name in ("setitem", "set")
    if name.endswith("_") and name not in ("and_", "or_", "not_", "requires_grad_"):
        name, in_place = name[:-1], True
    name = _IN_PLACE.get(name, name)
    return _SYNONYMS.get(name, name) + ("_" if in_place else " ")


def name_of(target: Function | str) -> str:
    """Return a function's name here, quickly. `parse` may refine it from the arguments."""
    return _canonical_name(target)[:-1]


def is_an_op(function: Function) -> bool:
    """Whether this is one of torch's own functions on the values of tensors."""
    module, name = (str(getattr(function, key, "")) for key in ("__module__", "__name__"))
    if module.startswith(("torch.nn.functional", "torch.masked")):
        return True
    return module.partition(".")[0] == "torch" and hasattr(torch.ops.aten, name)


@dynamo_hints.constant
def _constant_name(target: Function | str) -> str:
    return _canonical_name(target)


def parse(target: Function | str, args: Args, kwargs: Kwargs) -> Call:
    """Name a call. `target` is a function, an op or the name of a method."""
    if target is getattr:
        target, args = args[1], args[:1]
    form = _constant_name(target)
    name, in_place = form[:-1], form[-1] == "_" or kwargs.get("inplace") is True
    if name == "view" and len(args) == 2 and isinstance(args[1], torch.dtype):
        name = "bitcast"
    elif name == "type" and len(args) == 1 and not kwargs:
        name = "dtype"
    elif name in ("max", "min") and len(args) == 2 and not isinstance(args[1], int):
        name = f"{name}imum"
    elif name == "to":
        given = [v for v in (*args[1:], *kwargs.values()) if v is not None]
        if all(isinstance(v, (torch.device, str, int, torch.memory_format)) for v in given):
            name = "move"
    return Call(name, args, kwargs, in_place)


def tensor_of(value: object) -> Tensor | None:
    """Return `value` if it is a tensor. This is the `TensorOf` for eager calls."""
    return value if isinstance(value, Tensor) else None


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """Return the dtype in which autocast would run a matmul of `x`, if it is on."""
    kind = x.device.type
    on = kind != "meta" and x.dtype != torch.float64 and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if on else None


def argument(call: Call, position: int, name: str, default: object = None) -> Any:
    return call.args[position] if position < len(call.args) else call.kwargs.get(name, default)


def operands(call: Call) -> list[Any]:
    """Return the arguments, with lists opened."""
    values: list[Any] = []
    for value in (*call.args, *call.kwargs.values()):
        values.extend(value if isinstance(value, (list, tuple)) else [value])
    return values


def with_operands(call: Call, change: Callable[[Any], Any]) -> Call:
    """Return `call` with `change` applied to each of its `operands`."""

    def each(value: object) -> Any:
        if isinstance(value, list):
            return [change(item) for item in value]
        return tuple([change(item) for item in value]) if type(value) is tuple else change(value)

    args = tuple([each(value) for value in call.args])
    return Call(call.name, args, {k: each(v) for k, v in call.kwargs.items()}, call.in_place)


def cast_target(call: Call, tensor_of: TensorOf) -> tuple[torch.dtype | None, torch.device | None]:
    """Return the dtype and the device that a cast asks for; either may be None."""
    dtype, device = _METHOD_DTYPES.get(call.name), None
    for value in (*call.args[1:], *call.kwargs.values()):
        like = tensor_of(value)
        if like is not None:
            dtype, device = like.dtype, like.device
        elif isinstance(value, torch.dtype):
            dtype = value
        elif call.name == "type" and isinstance(value, (str, type)):
            kind = (value if isinstance(value, str) else value.__name__).split(".")[-1]
            dtype = _METHOD_DTYPES.get(_TYPE_NAMES.get(kind[: -len("Tensor")], ""))
        elif isinstance(value, (torch.device, str)):
            device = torch.device(value)
    return dtype, device


def along_last(call: Call, rank: int) -> bool:
    """Whether a scoring, reduction, selection or gather runs along the last of `rank` axes."""
    position = {"topk": 2, "norm": 2, "vector_norm": 2, "normalize": 2, "take_along_dim": 2}
    default = {"topk": -1, "sort": -1, "argsort": -1, "normalize": 1}.get(call.name)
    dim = argument(call, position.get(call.name, 1), "dim", call.kwargs.get("axis", default))
    if call.name == "multinomial" or (dim is None and rank == 1):
        return True
    if dim is None and call.name in ("softmax", "log_softmax"):
        return rank == 2  # torch's implicit choice
    if isinstance(dim, (list, tuple)) and len(dim) == 1:
        dim = dim[0]
    return isinstance(dim, int) and dim in (-1, rank - 1)


def keeps_axes(call: Call) -> bool:
    """Whether a reduction has `keepdim`, so that its result can meet its source again."""
    position = {"norm": 3, "vector_norm": 3, "std": 3, "var": 3}.get(call.name, 2)
    return argument(call, position, "keepdim", call.kwargs.get("keepdims")) is True


def copies(call: Call) -> bool:
    """Whether a cast gives a new tensor even where the dtype stays."""
    flags = [value for value in call.args[1:] if isinstance(value, bool)]
    return call.name == "_to_copy" or call.kwargs.get("copy") is True or flags[1:] == [True]


def picks_columns(call: Call, tensor_of: TensorOf) -> bool:
    """Whether this indexes the last axis with a tensor of integers, as a gather does."""
    if call.name not in ("getitem", "index") or tensor_of(call.args[0]) is None:
        return False
    index = call.args[1] if isinstance(call.args[1], (tuple, list)) else (call.args[1],)
    last, source = tensor_of(index[-1]) if index else None, tensor_of(call.args[0])
    if last is None or source is None or last.dtype == torch.bool:
        return False
    counted = [i for i in index if i is not None or call.name == "index"]
    return any(i is Ellipsis for i in index) or len(counted) == source.dim() > 1
