"""One real engine, in a process of its own."""

import json
import os
import sys

PROMPT = list(range(5, 45))
_OPTIONS = {
    "skip_tokenizer_init": True,
    "max_model_len": 128,
    "max_num_batched_tokens": 128,
    "max_num_seqs": 2,
    "kv_cache_memory_bytes": 1 << 26,
    "enable_prefix_caching": False,
    "worker_extension_cls": "tests.engines.vllm.probe.Probe",
}


def take_the_gpus_compile_path():
    """Piecewise compilation with its cache, and the MoE layer as one opaque op."""
    import torch
    from vllm.compilation.passes import pass_manager
    from vllm.config import CompilationMode
    from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
    from vllm.platforms.cpu import CpuPlatform

    update = CpuPlatform.check_and_update_config

    def keep_the_mode(config):
        update(config)
        config.compilation_config.mode = CompilationMode.VLLM_COMPILE
        config.compilation_config.compile_sizes = []
        for name in ("fuse_norm_quant", "fuse_act_quant", "fuse_attn_quant"):
            setattr(config.compilation_config.pass_config, name, False)

    ops = torch.ops.vllm
    CpuPlatform.check_and_update_config = staticmethod(keep_the_mode)
    MoERunner._select_forward = lambda self: (
        ops.moe_forward if self._shared_experts is None else ops.moe_forward_shared
    )
    pass_manager.FixFunctionalizationPass.__call__ = lambda self, graph: None


def main(options, env, log):
    """Print what `scenario` makes of an `LLM`, or an `owner` that builds its own."""
    os.environ.update(env)
    import torch
    from vllm import LLM

    with open(log, "w") as output:
        for stream in (1, 2):
            os.dup2(output.fileno(), stream)
    if options.pop("piecewise", False):
        take_the_gpus_compile_path()
    elif options.setdefault("enforce_eager", True):
        torch.compiler.set_stance("force_eager")  # vLLM compiles some helpers regardless
    exec(options.pop("prelude", ""), {})
    scenario, owner = options.pop("scenario", probed), options.pop("owner", None)
    result = owner(options["model"]) if owner else scenario(LLM(**_OPTIONS | options))
    print("RESULT", json.dumps(result), flush=True)


def probed(llm, reloads=False):
    from vllm import SamplingParams

    def generated():
        sampling = SamplingParams(temperature=0, max_tokens=3, logprobs=0, ignore_eos=True)
        (output,) = llm.generate({"prompt_token_ids": PROMPT}, sampling, use_tqdm=False)[0].outputs
        return [
            (t, step[t].logprob) for t, step in zip(output.token_ids, output.logprobs, strict=True)
        ]

    llm.collective_rpc("start_probe")
    result = {"tokens": generated(), **llm.collective_rpc("probed")[0]}
    if "fxprecision.engines.vllm.worker" in sys.modules:
        result["report"] = llm.collective_rpc("fxprecision_report")[0]
    if reloads:
        llm.collective_rpc("negate_head")
        result["negated"] = generated()
        llm.collective_rpc("reload_weights")
        result["reloaded"] = generated()
    return result
