"""Running one torch call under the table. A bound model and a compiled graph both do this.

Most calls only move values or round them correctly, and run as they are. The others run under
the override, which sees the ATen ops that they come down to.
"""

import functools
import operator
import types
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import CausalBias, CausalVariant
from torch.overrides import TorchFunctionMode

from fxprecision._torch import dispatcher, dynamo_hints
from fxprecision.aliases import Args, Function, Kwargs
from fxprecision.body import attention, custom_op, elementwise, safe_ops, sharding
from fxprecision.body.override import Override
from fxprecision.body.written_out import Shares
from fxprecision.errors import PolicyError
from fxprecision.ops.library import BODY_CALL
from fxprecision.semantics import calls

# By the names that `calls.name_of` gives them. A compiler cannot change these either.
MOVES = (safe_ops.MOVES | calls.QUERIES | calls.VIEWS | calls.JOINS | calls.GATHERS) | calls.words(
    """setitem item tolist bool int long index one_hot tensor as_tensor new_tensor and or xor and_
    or_ not_ iand ior requires_grad_ view_as_real view_as_complex real imag iter contains
    format repr deepcopy _set_grad_enabled _is_view
    _enter_autocast _exit_autocast dim_order"""
)
_OFTEN_PLAIN: dict[str, elementwise.CallTest] = {
    **elementwise.IS_PLAIN,
    "sort": lambda args, _: bool(args) and not args[0].is_floating_point(),
    "cumsum": lambda args, _: bool(args) and args[0].dim() == 1,
    "dropout": lambda _, kw: bool(kw) and not (kw.get("training", 1) and kw.get("p", 1)),
}
_COMPUTE_AS_OUT = calls.words("sum mean cumsum")  # their `out=` stands for a `dtype=`
_functions: dict[str, Function] = {}


def moves(name: str) -> bool:
    """Whether a call needs no override, in eager or in compiled code."""
    if "::" in name:
        return safe_ops.judge_foreign(*name.split("::")) is safe_ops.Safe.MOVES
    return name in MOVES or name.startswith("is_")


def plainness(name: str) -> bool | elementwise.CallTest:
    """Whether eager code needs no override for a call, or a test of its args and kwargs."""
    if name == "embedding":
        return lambda args, kwargs: not sharding.has_shards(args, kwargs)
    if moves(name) or name in safe_ops.ROUNDS | calls.CASTS | {"floordiv", "mod"}:
        return True
    return _OFTEN_PLAIN.get(name, False)


@dynamo_hints.constant
def is_the_models(function: Function) -> bool:
    """Whether a function in a graph is a model's own Python, which `allow_in_graph` kept whole."""
    package = str(getattr(function, "__module__", "")).partition(".")[0]
    return isinstance(function, types.FunctionType) and package not in ("torch", "fxprecision")


@dynamo_hints.constant
def key_of(function: Function | str) -> str:
    """Return the name by which a graph hands `function`, or a method of that name, to `call`."""
    if isinstance(function, str):
        return key_of(getattr(Tensor, function))
    key = dispatcher.op_name(function) or getattr(function, "__name__", "call")
    if getattr(Tensor, key, None) is function:
        key = f"Tensor.{key}"
    while _functions.setdefault(key, function) != function:
        key += "'"
    return key


def function_of(key: str) -> Function:
    return _functions[key]


@torch.fx.node.has_side_effect  # the call may work in place
@torch.compiler.allow_in_graph
def call(key: str, kernel: str, ordered: bool, /, *args: object, **kwargs: object) -> Any:
    """A node of a graph: `run` of the function that `key_of` named.

    Dynamo keeps it whole. AOTAutograd traces it, and finds `fxprecision::body` for each op.
    """
    kind = _Exporting if torch.compiler.is_exporting() else Override
    return run(kind(kernel, ordered), _functions[key], args, kwargs)


@torch.fx.node.has_side_effect
def fused_call(key: str, kernel: str, ordered: bool, /, *args: object, **kwargs: object) -> Any:
    """As `call`, but AOTAutograd finds the steps of `body.fusable` for each op that has them."""
    return run(Override(kernel, ordered, fuses=True), _functions[key], args, kwargs)


class _Exporting(Override):
    """Has each call recorded as `fxprecision::body_call`. Exporting sees nothing below autograd."""

    def record(self, function: Function, args: Args, kwargs: Kwargs) -> Any:
        encoded = custom_op.encode(_public_name(function), self.kernel, self.ordered, args, kwargs)
        results, parsed = BODY_CALL(*encoded), calls.parse(function, args, kwargs)
        if parsed.in_place:
            return args[0].copy_(results[0])
        pair = getattr(torch.return_types, parsed.name, tuple)
        return results[0] if len(results) == 1 else pair(results)


def _public_name(function: Function) -> str:
    """Return the `module:function` by which another process finds a torch call."""
    if op := dispatcher.op_name(function):
        return f"torch:ops.{op.replace('::', '.')}"
    if listed := torch.overrides.resolve_name(function):
        return listed.replace(".", ":", 1)
    for module in (torch, operator):
        if getattr(module, name := getattr(function, "__name__", ""), None) is function:
            return f"{module.__name__}:{name}"
    raise PolicyError(f"cannot export the body's call of {function!r}, which has no public name")


def run_exported(*encoded: Any) -> list[Tensor]:
    """The op `fxprecision::body_call`."""
    function, kernel, ordered, args, kwargs = custom_op.decode(*encoded)
    if calls.parse(function, args, kwargs).in_place:  # the program makes the write itself
        args = (args[0].clone(), *args[1:])
    result = run(Override(kernel, ordered), function, args, kwargs)
    return [result] if isinstance(result, Tensor) else list(result)


def run(override: Override, function: Function, args: Args, kwargs: Kwargs) -> Any:
    """Call `function` under the override."""
    if is_the_models(function):
        with _Within(override):
            return function(*args, **kwargs)
    return _run_whole(override, function, args, kwargs)


def _run_whole(override: Override, function: Function, args: Args, kwargs: Kwargs) -> Any:
    name = calls.name_of(function)
    if kwargs.get("out") is not None and not dispatcher.op_name(function):
        return _into_out(override, function, args, dict(kwargs))
    if isinstance(override, _Exporting) and name != "multi_head_attention_forward":
        return override.record(function, args, kwargs)
    on_shards = functools.partial(_linear, override)
    if (result := sharding.run(name, on_shards, args, kwargs)) is not None:
        return result
    if name in _WHOLE:
        return _WHOLE[name](override, *args, **kwargs)
    if name == "einsum" and len(calls.operands(calls.Call(name, args, kwargs))) > 3:
        override.refuse("torch.einsum", "with three operands, its path follows their sizes")
    with override:
        return function(*args, **kwargs)


def _into_out(override: Override, function: Function, args: Args, kwargs: Kwargs) -> Any:
    """Run a call that has `out=` without it, and copy the result."""
    out = kwargs.pop("out")
    targets = [out] if isinstance(out, Tensor) else list(out)
    if calls.name_of(function) in _COMPUTE_AS_OUT and kwargs.get("dtype") is None:
        kwargs["dtype"] = out.dtype
    result = run(override, function, args, kwargs)
    pairs = list(zip(targets, [result] if isinstance(result, Tensor) else result, strict=True))
    if any(target.dtype != values.dtype for target, values in pairs):
        function(*args, **kwargs, out=out)  # some of torch's ops cast, and the others raise here
    for target, values in pairs:
        if target.shape != values.shape:
            target.resize_(values.shape).as_strided_(values.shape, values.stride())
        target.copy_(values)
    return out if isinstance(out, Tensor) else type(result)(targets)


def _linear(
    override: Override, input: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    """torch adds the bias before or after it rounds, by the input's strides. This is before."""
    with override:
        if bias is None or input.dim() == 2 or weight.dim() != 2 or not dispatcher.is_plain(input):
            return F.linear(input, weight, bias)
        rows = input.flatten(0, -2) if input.dim() > 2 else input[None]
        return F.linear(rows, weight, bias).view(*input.shape[:-1], weight.shape[0])


def _written_out(bias: CausalBias, device: torch.device) -> Tensor:
    queries, keys = bias.seq_len_q, bias.seq_len_kv
    diagonal = keys - queries if bias.variant == CausalVariant.LOWER_RIGHT else 0
    return torch.ones(queries, keys, dtype=torch.bool, device=device).tril(diagonal)


def _attention(
    override: Override,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if isinstance(attn_mask, CausalBias):  # it holds no values, and on CUDA picks torch's kernels
        attn_mask = _written_out(attn_mask, query.device)
    tensors = [query, key, value, *([] if attn_mask is None else [attn_mask])]
    options: Kwargs = {"scale": scale, "enable_gqa": enable_gqa}
    if kinds := [type(tensor) for tensor in tensors if dispatcher.has_own_functions(tensor)]:
        given = (query, key, value, attn_mask, dropout_p, is_causal)
        with _Within(override):  # the subclass comes back here with the tensors that it stands for
            return kinds[0].__torch_function__(
                F.scaled_dot_product_attention, tuple(set(kinds)), given, options
            )
    return attention.attend(override, (query, key, value, attn_mask), dropout_p, is_causal, options)


class _Within(TorchFunctionMode):
    """Runs each torch call of a function that is itself written in Python."""

    def __init__(self, override: Override) -> None:
        self._override, self._shares = override, Shares()

    def __torch_function__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        name, kwargs = calls.name_of(func), kwargs or {}
        self._override.ordered = self._shares.orders(name, args)
        if moves(name):
            result = func(*args, **kwargs)
        else:
            result = _run_whole(self._override, func, args, kwargs)
        self._shares.note(name, args, result)
        return result


@functools.cache
def _unannounced(function: Function) -> Function:
    """Return a copy of a function of `torch.nn.functional` that does not hand itself to a mode."""
    names = {**function.__globals__, "has_torch_function": lambda _: False}
    return types.FunctionType(function.__code__, names, None, function.__defaults__)


def _multi_head_attention(
    override: Override, *args: object, **kwargs: object
) -> tuple[Tensor, Tensor | None]:
    with _Within(override):
        return _unannounced(F.multi_head_attention_forward)(*args, **kwargs)


_WHOLE: dict[str, Function] = {
    "linear": _linear,
    "scaled_dot_product_attention": _attention,
    "multi_head_attention_forward": _multi_head_attention,
}
