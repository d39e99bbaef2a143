"""verl's own command on a CPU: Ray, its FSDP workers on gloo, and vLLM's server."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas

from tests.engines.checkpoints import PROMPTS, with_tokenizer
from tests.engines.vllm.install import ENVIRONMENT

_ENVIRONMENT = ENVIRONMENT | {
    "VERL_USE_EXTERNAL_MODULES": "tests.engines.verl.cpu_platform",
    "VERL_PLATFORM": "cpu",
    "VERL_ENGINE_DEVICE": "cuda",  # its FSDP engine is registered under that name
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # which keeps Ray on loopback
    "RAY_USAGE_STATS_ENABLED": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "USE_HUB_KERNELS": "0",  # with them, this transformers cannot load as verl does, on meta
}
_OPTIONS = """
algorithm.adv_estimator=grpo
data.train_batch_size=4 data.max_prompt_length=160 data.max_response_length=16
data.dataloader_num_workers=0 data.filter_overlong_prompts=False
reward.num_workers=1 reward.custom_reward_function.path=pkg://tests.engines.verl.trainer
trainer.n_gpus_per_node=2 trainer.total_training_steps=2 trainer.val_before_train=False
trainer.logger=[file] trainer.resume_mode=disable
ray_kwargs.ray_init.num_cpus=16 +ray_kwargs.ray_init.num_gpus=2
+ray_kwargs.ray_init.include_dashboard=False +ray_kwargs.ray_init.object_store_memory=200000000
transfer_queue.backend.SimpleStorage.num_data_storage_units=1
+model.override_config.attn_implementation=sdpa
actor.ppo_mini_batch_size=4 actor.optim.lr=1e-3 actor.use_kl_loss=True
actor.use_dynamic_bsz=True actor.ppo_max_token_len_per_gpu=256
actor.use_torch_compile=False ref.use_torch_compile=False
actor.fsdp_config.use_torch_compile=False ref.fsdp_config.use_torch_compile=False
rollout.name=vllm rollout.n=2 rollout.agent.num_workers=1 rollout.enforce_eager=True
rollout.max_model_len=192 rollout.max_num_batched_tokens=192 rollout.max_num_seqs=8
rollout.free_cache_engine=False +rollout.enable_sleep_mode=False
rollout.gpu_memory_utilization=0.05 +rollout.engine_kwargs.vllm.kv_cache_memory_bytes=67108864
rollout.checkpoint_engine.update_weights_bucket_megabytes=1
"""


def compute_score(solution_str, **_):
    return float(sum(map(ord, solution_str)) % 5)


def _in_full(option):
    name = option.lstrip("+")
    is_short = name.split(".")[0] in ("model", "actor", "ref", "rollout")
    return option.replace(name, f"actor_rollout_ref.{name}") if is_short else option


def train(path, policy, *options):
    """Return the metrics of each step, and all that the command printed."""
    with_tokenizer(path)
    data, metrics = Path(path, "prompts.parquet"), Path(path, "metrics.jsonl")
    prompts = [[{"role": "user", "content": "".join(map(chr, ids))}] for ids in PROMPTS * 2]
    rest = {"data_source": "ids", "reward_model": {"ground_truth": ""}}
    pandas.DataFrame([{"prompt": prompt, **rest} for prompt in prompts]).to_parquet(data)
    given = [f"model.path={path}", f"data.train_files={data}", f"data.val_files={data}", *options]
    with tempfile.TemporaryDirectory() as short:  # Ray's sockets need a short path
        own = {"FXPRECISION_POLICY": policy, "VERL_FILE_LOGGER_PATH": str(metrics)}
        own |= {"RAY_TMPDIR": short, "DIST_INIT_METHOD": f"file://{short}/ranks"}
        own["PYTHONPATH"] = os.pathsep.join([os.getcwd(), os.environ.get("PYTHONPATH", "")])
        done = subprocess.run(
            [
                sys.executable,
                "-m",
                "verl.trainer.main_ppo",
                *map(_in_full, _OPTIONS.split() + given),
            ],
            env=os.environ | _ENVIRONMENT | own,
            cwd=path,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=900,
        )
    Path(path, "output.txt").write_text(done.stdout)  # pytest shortens it in a failure
    lines = metrics.read_text().splitlines() if metrics.exists() else []
    return [json.loads(line)["data"] for line in lines], done.stdout
