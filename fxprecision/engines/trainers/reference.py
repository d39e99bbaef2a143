"""The reference log-probs that DPO and KTO compute as they are built, before any policy holds."""

import contextlib
import re
import sys
from typing import Any

import torch

from fxprecision.aliases import DPOTrainer
from fxprecision.patching import replaced
from fxprecision.policy.model import Policy

_HASH = "_precompute_model_hash"  # TRL caches the log-probs under it


def is_precomputed(trainer: DPOTrainer) -> bool:
    return getattr(trainer, _HASH, None) is not None


def unsupported_reason(trainer: DPOTrainer) -> str | None:
    """Return a warning if the model that gave those log-probs is no longer there to ask."""
    hash_module = sys.modules["trl.trainer.utils"].hash_module  # type: ignore[attr-defined]
    own = str(getattr(trainer, _HASH)).partition(" ")[0]
    kept = trainer.ref_model is not None
    if kept or (not trainer.is_fsdp_enabled and hash_module(trainer.model) == own):
        return None
    return (
        "the reference log-probs were precomputed outside the policy, by weights that are gone; "
        "set precompute_ref_log_probs=False"
    )


def compute_again(trainer: DPOTrainer, policy: Policy, patches: contextlib.ExitStack) -> None:
    args = trainer.args

    def again(data: Any, name: str, batch: int) -> Any:
        if isinstance(data, dict):
            return {key: again(each, key, batch) for key, each in data.items()}
        old = [column for column in data.column_names if re.fullmatch("ref_.*logps", column)]
        size = args.precompute_ref_batch_size or batch
        return trainer._precompute_ref_logps(data.remove_columns(old), name, size)

    key = f"{getattr(trainer, _HASH)} {policy.fingerprint}"
    patches.enter_context(replaced(trainer, _HASH, key))
    with torch.random.fork_rng(devices=[]):  # a data loader draws a seed
        for name in ("train", "eval"):
            if (data := getattr(trainer, f"{name}_dataset")) is not None:
                data = again(data, name, getattr(args, f"per_device_{name}_batch_size"))
                patches.enter_context(replaced(trainer, f"{name}_dataset", data))
