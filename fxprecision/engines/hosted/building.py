"""Building a model as `from_pretrained` would, with no weights, and sharding it among ranks."""

import torch
import torch.distributed as dist
import transformers
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from fxprecision.aliases import Function, Kwargs
from fxprecision.engines.model_setup import round_as_the_trainer
from fxprecision.errors import CoverageError, first_line
from fxprecision.ops import sharded


def from_checkpoint(
    path: str,
    ranks: dist.ProcessGroup,
    dtype: torch.dtype,
    revision: str | None,
    trust_remote_code: bool,
    overrides: Kwargs | Function,
) -> PreTrainedModel:
    """Return the `blank` model of a checkpoint, on the default device, as a trainer would build it.

    `overrides` are options of its config, or a function that changes that.
    """
    options = {"revision": revision, "trust_remote_code": trust_remote_code}
    try:
        kind = PreTrainedConfig.get_config_dict(path, **options)[0].get("model_type")
        # Engines put classes of their own into `AutoConfig`.
        own = getattr(transformers, CONFIG_MAPPING_NAMES.get(kind, "AutoConfig"))
        config = own.from_pretrained(path, **options, **({} if callable(overrides) else overrides))
        config = overrides(config) if callable(overrides) else config
        model = blank(
            config,
            torch.get_default_device(),
            ranks,
            dtype=dtype,
            trust_remote_code=trust_remote_code,
        )
    except (ValueError, OSError, ImportError) as error:
        raise CoverageError(
            f"transformers cannot build this model ({first_line(error)})"
        ) from error
    model.name_or_path = path  # where `apply` looks for routers that were saved in fp32
    return model


def blank(
    config: PreTrainedConfig,
    device: torch.device,
    ranks: dist.ProcessGroup | None = None,
    **options: object,
) -> PreTrainedModel:
    """Return the model on `device`, all zeros. `options` are those of `from_pretrained`.

    As for a trainer, buffers such as the rotary frequencies are computed on the CPU.
    """
    sees = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    # Where transformers has a class for the text alone, the towers take no memory.
    whole = sees and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING
    with torch.device("meta"):
        auto = AutoModelForImageTextToText if whole else AutoModelForCausalLM
        shape = auto.from_config(config, **options)
    options.pop("trust_remote_code", None)
    with torch.device("cpu"):
        state = {
            name: torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)
            for name, tensor in shape.state_dict().items()
            if name not in shape.all_tied_weights_keys
        }
        model = type(shape).from_pretrained(None, config=shape.config, state_dict=state, **options)
        round_as_the_trainer(model)
        if ranks is not None and ranks.size() > 1:
            _shard(model.requires_grad_(False), ranks, device)
    for tensor in model.state_dict(keep_vars=True).values():
        if not sharded.is_sharded(tensor):
            tensor.data = torch.zeros(tensor.shape, dtype=tensor.dtype, device=device)
    return model.to(device).requires_grad_(False)


def _shard(model: PreTrainedModel, ranks: dist.ProcessGroup, device: torch.device) -> None:
    """Apply transformers' own plans, on a group that need not be the whole world.

    Experts are always dealt out whole, since cutting each one would add floats across ranks.
    """
    from torch.distributed.device_mesh import DeviceMesh
    from transformers.distributed import DistributedConfig, expert_parallel, tensor_parallel, utils

    mesh = DeviceMesh.from_group(ranks, device.type, mesh_dim_names=("tp",))
    model._mesh_manager, size = utils.TransformersDeviceMesh(mesh, mesh), ranks.size()
    for name in model.all_tied_weights_keys:  # the plans expect a model that is not yet tied
        owner, _, own = name.rpartition(".")
        setattr(model.get_submodule(owner), own, nn.Parameter(model.get_parameter(name), False))
    try:
        wanted = DistributedConfig(tp_size=size, ep_size=size if model.ep_plan else 1)
        tensors, experts, _ = model._resolve_parallel_plans(wanted)
        tensor_parallel.apply_tensor_parallelism(
            model, mesh, _with_whole_heads(model, tensors, size)
        )
        expert_parallel.apply_expert_parallelism(model, mesh, mesh, experts)
    except ValueError as error:
        raise CoverageError(
            f"transformers cannot shard this model among {size} ranks ({first_line(error)}); "
            "set a smaller tensor parallel size"
        ) from error
    model.tie_weights()


def _with_whole_heads(model: PreTrainedModel, plan: dict[str, str], size: int) -> dict[str, str]:
    """With more ranks than heads of keys, several ranks hold the same head."""
    config, plan = model.config.get_text_config(), dict(plan)
    heads = config.num_attention_heads
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    if heads % size or (key_heads % size and size % key_heads):
        raise ValueError(f"it has {heads} heads, and {key_heads} for keys")
    for name in plan if key_heads < size else ():
        parent, layer, _ = name.rpartition("." + ("k_proj" if ".k_proj" in name else "v_proj"))
        if layer and plan[parent + layer] != "colwise_gather_output":
            plan[name] = "unit_colwise"
            model.get_submodule(parent).num_key_value_groups = heads // size
    return plan
