"""What a sampler's and a trainer's transformers models must share, to have the same bits."""

from collections import Counter

import torch
from torch import nn

from fxprecision.aliases import PreTrainedModel
from fxprecision.ir import dtypes


def dtype_of(model: nn.Module) -> torch.dtype:
    """Return the dtype of most of a model's weights. Its config does not follow a cast."""
    counts = Counter[torch.dtype]()
    for weight in model.parameters():
        counts[weight.dtype] += weight.numel()
    return counts.most_common(1)[0][0]


def setup_of(model: PreTrainedModel) -> str:
    """Name the options of a transformers model that decide its bits under a rule for the body."""
    config = model.config
    # The other implementations of experts agree with each other.
    is_eager = config._experts_implementation == "eager"
    in_a_loop = is_eager and model._can_set_experts_implementation()
    weights = f"{dtypes.name(dtype_of(model))} weights"
    return f"{weights}, {config._attn_implementation} attention" + ", eager experts" * in_a_loop
