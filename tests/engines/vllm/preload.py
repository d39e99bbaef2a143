"""What every engine would import, which takes longer than to run one. They fork from here."""

import gc
import os

os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "OMP_NUM_THREADS": "1"}
os.environ |= {"VLLM_MLA_DISABLE": "1"}  # this build has no latent attention of so small a size

import vllm.entrypoints.llm
import vllm.v1.worker.cpu_worker  # noqa: F401
from vllm import ModelRegistry
from vllm.model_executor.models import deepseek_v2, glm4_moe, qwen3_moe
from vllm.platforms import current_platform

# Given only a model's name, vLLM starts another Python to look at its class.
for model in (
    deepseek_v2.DeepseekV3ForCausalLM,
    glm4_moe.Glm4MoeForCausalLM,
    qwen3_moe.Qwen3MoeForCausalLM,
):
    ModelRegistry.register_model(model.__name__, model)
type(current_platform).simple_compile_backend = "eager"  # for the helpers of its sampler
gc.freeze()
