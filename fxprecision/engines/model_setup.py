"""What a sampler's and a trainer's transformers models must share, to have the same bits."""

import re
from collections import Counter

import torch
from torch import nn

from fxprecision.aliases import PreTrainedModel
from fxprecision.ir import dtypes
from fxprecision.report.bound import bindings_in
from fxprecision.tracing.rounded import is_mixed_precision

ADAPTER_PARTS = "lora_A.weight", "lora_B.weight", "lora_scaling"  # after a layer's name
_WRAPPERS = re.compile(
    r"^base_model\.model\.|\b(base_layer|original_module|modules_to_save\.\w+|language_model"
    r"|_orig_mod|_\w+_wrapped_module)\."
)


def round_as_the_trainer(model: nn.Module) -> None:
    """Under mixed precision, no router keeps an fp32 weight. Buffers keep their dtype there."""
    dtype = dtype_of(model)
    for weight in model.parameters() if is_mixed_precision() else ():
        if weight.is_floating_point() and weight.dtype != dtype:
            weight.data = weight.data.to(dtype)


def plain_name(name: str) -> str:
    """Return a path without what peft, torch and a class for images put around the decoder."""
    return _WRAPPERS.sub("", name)


def dtype_of(model: nn.Module) -> torch.dtype:
    """Return the dtype of most of a model's weights. Its config does not follow a cast."""
    counts = Counter[torch.dtype]()
    for weight in model.parameters():
        counts[weight.dtype] += weight.numel()
    return counts.most_common(1)[0][0]


def kernel_of(model: nn.Module) -> str:
    """Return the kernels that a bound model's rule for the body asks for."""
    return next(b.body.kernel for _, b in bindings_in(model) if b.body and b.body.kernel)


def setup_of(model: PreTrainedModel, dtype: torch.dtype | None = None) -> str:
    """Name the options of a transformers model that decide its bits under a rule for the body."""
    config = model.config
    # The other implementations of experts agree with each other.
    is_eager = config._experts_implementation == "eager"
    in_a_loop = is_eager and model._can_set_experts_implementation()
    weights = f"{dtypes.name(dtype or dtype_of(model))} weights"
    return f"{weights}, {config._attn_implementation} attention" + ", eager experts" * in_a_loop
