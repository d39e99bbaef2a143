"""Running a trainer's passes on its fp32 weights as vLLM holds them: rounded to 16 bits.

Autocast rounds only a matmul's operands. It leaves embeddings, norms and the residual stream in
fp32, which no 16-bit sampler has. So each step runs on rounded copies, as under FSDP's and
DeepSpeed's mixed precision. Gradients, the optimizer and checkpoints stay in fp32.
"""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from fxprecision._torch import nn_modules
from fxprecision.aliases import GRPOTrainer, Json
from fxprecision.engines.model_setup import dtype_of, plain_name
from fxprecision.patching import replaced
from fxprecision.report.bound import bindings_in

_STEPS = "training_step", "prediction_step"  # each holds its rollout and its backward pass
NOTE = "each step runs on copies of the fp32 weights that are rounded as vLLM's are"


def are_needed(
    trainer: GRPOTrainer, hosted: Json, autocast: tuple[str, torch.dtype] | None
) -> bool:
    same = autocast is not None and autocast[1] == getattr(torch, hosted["dtype"])
    return same and dtype_of(trainer.model) == torch.float32


def keep(
    trainer: GRPOTrainer, hosted: Json, half: tuple[str, torch.dtype], patches: contextlib.ExitStack
) -> None:
    """Round the policy's weights and the reference's in each step, until `patches` is closed."""
    wide = set(map(plain_name, hosted["in_fp32"]))

    @contextlib.contextmanager
    def rounded() -> Iterator[None]:
        models = [
            nn_modules.uncompiled(m) for m in (trainer.model, trainer.ref_model) if m is not None
        ]
        with contextlib.ExitStack() as stack:
            for model in models:
                for record in {
                    id(b.body.record): b.body.record for _, b in bindings_in(model) if b.body
                }.values():
                    stack.enter_context(replaced(record, "half", half))
                if not (trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled):  # they round
                    stack.enter_context(
                        nn_modules.cast_for_a_while(model, _narrow(model, wide), half[1])
                    )
            yield

    for name in _STEPS:
        patches.enter_context(replaced(trainer, name, rounded()(getattr(trainer, name))))


def _narrow(model: nn.Module, wide: set[str]) -> list[torch.Tensor]:
    """Return the fp32 tensors that the engine holds in 16 bits, which no adapter's are."""
    named = (*model.named_parameters(), *model.named_buffers())
    return [
        tensor
        for name, tensor in named
        if tensor.dtype == torch.float32 and plain_name(name) not in wide and ".lora_" not in name
    ]
