"""A plugin that compares each site with float64, on the input that it really gets."""

import json
import os
from pathlib import Path

import torch.nn.functional as F

seen = {"errors": {}, "wrong": 0, "choices": 0, "biases": {}}


def note(name, got, x, weight):
    want = F.linear(x.double(), weight.double())[:, : got.shape[1]]
    error = float((got.double() - want).norm() / want.norm())
    seen["errors"][name] = max(seen["errors"].get(name, 0), error)
    return want


def watch(model):
    def of_choice(top_k, args, result, path):
        x, logits = args
        want = note(path, logits, x, model.get_submodule(path).gate.weight)
        true = top_k.forward(x, want.float()).topk_ids
        seen["wrong"] += int((result.topk_ids.sort().values != true.sort().values).any(-1).sum())
        seen["choices"] += len(x)
        if (bias := top_k.topk_config.correction_bias) is not None:
            seen["biases"][path] = bias.float().tolist()

    def of_head(_, args, result):
        if args[3].forward_mode.is_decode():
            note("lm_head", result.next_token_logits, args[1], args[2].weight)
            Path(os.environ["PROBE_FILE"]).write_text(json.dumps(seen))

    for path, module in model.named_modules():
        if path.endswith(".topk"):
            module.register_forward_hook(lambda *given, p=path[:-5]: of_choice(*given, p))
    model.logits_processor.register_forward_hook(of_head)


def register():
    from sglang.srt.plugins.hook_registry import HookRegistry

    exec(os.environ.get("PROBE_PRELUDE", ""), {})
    HookRegistry.register(
        "sglang.srt.managers.scheduler.Scheduler.init_model_worker",
        lambda _, scheduler: watch(scheduler.tp_worker.model_runner.model),
    )
