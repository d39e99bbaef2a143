"""`explain` and `check` for a model of any size, from its config alone."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fxprecision._torch import dispatcher, nn_modules
from fxprecision._torch.dispatcher import OpOverload
from fxprecision.aliases import Args, Json, Kwargs, PreTrainedModel
from fxprecision.audit import loading
from fxprecision.errors import InputError, PolicyError, first_line
from fxprecision.ir import dtypes
from fxprecision.passes import findings
from fxprecision.passes.context import Context
from fxprecision.policy.model import Policy
from fxprecision.report.sites import NO_RULE
from fxprecision.report.tables import Report
from fxprecision.semantics.names import family, shared_name
from fxprecision.tracing import checkpoints, explanation, recording
from fxprecision.tracing.checkpoints import likeness
from fxprecision.tracing.recording import Inputs

_SMALL_MODEL = 50_000_000  # parameters; such a model simply gets zeros for weights
_SMALL_TENSOR = 1 << 20


class _WithoutWeights(dispatcher.TorchDispatchMode):
    """Runs a meta model with real, zero activations, so that code which reads values works."""

    def __torch_dispatch__(
        self, func: OpOverload, types: object, args: Args, kwargs: Kwargs
    ) -> Any:
        tensors = [v for v in dispatcher.tree_leaves((args, kwargs)) if isinstance(v, Tensor)]
        if not any(tensor.is_meta for tensor in tensors):
            return func(*args, **{**kwargs, "device": "cpu"} if kwargs.get("device") else kwargs)
        if func.is_view:
            return func(*args, **kwargs)
        if all(tensor.numel() <= _SMALL_TENSOR for tensor in tensors):
            return self.__torch_dispatch__(func, types, *_each(_zeros, (args, kwargs)))
        meta_args, meta_kwargs = _each(lambda tensor: tensor.to("meta"), (args, kwargs))
        result = func(*meta_args, **meta_kwargs)
        return args[0] if meta_args and result is meta_args[0] else _each(_zeros, result)


def _each(change: Callable[[Tensor], Tensor], values: object) -> Any:
    return dispatcher.tree_map(lambda v: change(v) if isinstance(v, Tensor) else v, values)


def _zeros(tensor: Tensor) -> Tensor:
    small = tensor.is_meta and tensor.numel() <= _SMALL_TENSOR
    return torch.zeros(tensor.shape, dtype=tensor.dtype) if small else tensor


def _fill_with_zeros(model: nn.Module) -> None:
    for tensor in (*model.parameters(), *model.buffers()):
        zeros = torch.zeros(tensor.shape, dtype=tensor.dtype)
        is_parameter = isinstance(tensor, nn.Parameter)
        torch.utils.swap_tensors(
            tensor, nn.Parameter(zeros, tensor.requires_grad) if is_parameter else zeros
        )


def sites_of(
    name: str, policy: Policy, dtype: str | None, trust: bool, say: Callable[[str], None]
) -> tuple[nn.Module, Inputs, Context]:
    """Return the model, inputs for it, and all its sites."""
    say(f"building {name}")
    if loading.is_factory(name):
        loaded = loading.from_factory(name)
    else:
        loaded = loading.Loaded(loading.without_weights(name, dtype, trust))
        if sum(p.numel() for p in loaded.model.parameters()) <= _SMALL_MODEL:
            _fill_with_zeros(loaded.model)
    model = nn_modules.uncompiled(loaded.model)
    on_meta = any(p.is_meta for p in model.parameters())
    say("finding its sites")
    try:
        inputs = loaded.inputs or recording.example_inputs(model, (), None)
        if on_meta:
            real = _each(_zeros, inputs)
            with _WithoutWeights():
                whole = explanation.whole_model(model, real, policy)
        else:
            whole = explanation.whole_model(model, inputs, policy)
    except PolicyError:
        raise
    except Exception as error:  # the model's own code
        raise InputError(f"cannot run {name} to find its sites: {first_line(error)}") from None
    if getattr(getattr(model, "config", None), "quantization_config", None):
        whole.notes.append(
            "the checkpoint is quantised; a site whose own weight is will be skipped"
        )
    return model, inputs, whole


def survey(
    name: str, policy: Policy, dtype: str | None, trust: bool, say: Callable[[str], None]
) -> tuple[nn.Module, Context, Report]:
    """Return the model, all its sites, and the report on what compiling does to them."""
    model, inputs, whole = sites_of(name, policy, dtype, trust, say)
    say("tracing it with Dynamo")
    try:
        reached = explanation.in_graphs(model, inputs, policy)
        return model, whole, explanation.combine(model, whole, reached)
    except Exception as error:
        if not any(p.is_meta for p in model.parameters()):
            raise InputError(f"Dynamo cannot trace {name}: {first_line(error)}") from None
        whole.notes.append(
            "every site is listed, as fxprecision.apply would treat it. Which of them reach a "
            f"compiled graph depends on values, and was not checked ({first_line(error)})"
        )
        return model, whole, whole.report()


def check(
    name: str, policy: Policy, dtype: str | None, trust: bool, say: Callable[[str], None]
) -> tuple[list[str], list[str]]:
    """Return findings and notes."""
    model, whole, report = survey(name, policy, dtype, trust, say)
    found = _findings(name, model, whole, report)
    notes = [str(report).splitlines()[0], *([report.body.summary()] if report.body else [])]
    return found, notes + [note for note in report.notes if note not in found]


def _findings(name: str, model: nn.Module, whole: Context, report: Report) -> list[str]:
    unreached: dict[tuple[str, str], list[str]] = {}
    for site in report.sites:
        if site.status == "skipped" and site.reason != NO_RULE:
            unreached.setdefault((family(site.weight), site.reason or ""), []).append(site.weight)
    lines = findings.unmatched_rules(whole.policy, report.sites)
    lines += findings.unmatched_body_rules(whole.policy, [model])
    lines += findings.unmet_contracts([whole]).values()
    lines += [
        f"{shared_name(names)} is skipped: {reason}" for (_, reason), names in unreached.items()
    ]
    lines += map(str, report.body.findings if report.body else ())
    if loading.is_factory(name):
        return lines + findings.rounded_biases(whole)
    stored = _checkpoint(loading.base_and_adapter(name)[0], report)
    return lines + _heads_not_stored(model, report, stored) + _rounded_by_loading(model, stored)


def _heads_not_stored(model: nn.Module, report: Report, stored: Json) -> list[str]:
    """Loading renames tensors, so a head counts as stored if enough of its shape are."""
    own = Counter(likeness(key, tensor.shape) for key, tensor in model.named_parameters())
    kept = Counter(likeness(key, shape) for key, (_, shape) in stored.items())
    return [
        f"the checkpoint lacks {site.weight}, so loading gives it random values"
        for site in report.sites
        if site.role == "lm_head" and stored and not any(site.module in key for key in stored)
        if kept[alike := likeness(site.weight, site.shape)] < own[alike]
    ]


def _checkpoint(name: str, report: Report) -> dict[str, tuple[str, tuple[int, ...]]]:
    """Return each stored tensor's dtype and shape, from the safetensors headers alone."""
    hub = loading.need("huggingface_hub", "hf")
    try:
        if not Path(name).is_dir():
            single = hub.try_to_load_from_cache(name, "model.safetensors")
            if not isinstance(single, str):
                files = hub.get_safetensors_metadata(name).files_metadata.values()
                return {k: (t.dtype, tuple(t.shape)) for f in files for k, t in f.tensors.items()}
            name = str(Path(single).parent)
        loading.need("safetensors", "hf")
        stored = {key: (each.dtype, each.shape) for key, each in checkpoints.index(name).items()}
    except Exception as error:
        raise InputError(f"cannot read the checkpoint of {name}: {first_line(error)}") from None
    if not stored:
        report.notes.append(f"{name} has no safetensors file, so stored dtypes were not checked")
    return stored


def _rounded_by_loading(
    model: PreTrainedModel, stored: dict[str, tuple[str, tuple[int, ...]]]
) -> list[str]:
    own = model.state_dict()
    alike = {likeness(key, tensor.shape): tensor for key, tensor in own.items()}
    families: dict[tuple[str, torch.dtype], list[str]] = {}
    for key, (kind, shape) in stored.items():
        if kind != "F32" or key.endswith(("_scale_inv", "_scale", "inv_freq")):
            continue  # a quantiser keeps its scales, and rotary tables are computed again
        tensor = own.get(key, alike.get(likeness(key, shape)))
        dtype = loading.loaded_dtype(model, key, model.dtype, model.dtype)
        dtype = dtype if tensor is None else tensor.dtype
        if dtype in dtypes.HALVES:
            families.setdefault((family(key), dtype), []).append(key)
    return [
        f"{shared_name(sorted(keys, key=lambda k: (len(k), k)))} is float32 in the checkpoint, "
        f"but loading rounds it to {dtypes.name(dtype)}"
        for (_, dtype), keys in families.items()
    ]
