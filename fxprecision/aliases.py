"""Names for types: those of a torch call in general, and those of optional dependencies."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

Function = Callable[..., Any]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Json = dict[str, Any]  # a document, in the form that `json.dumps` takes
Layer = Any  # of a serving engine. They have no common class, and we add attributes to them

if TYPE_CHECKING:
    from transformers import Cache, PreTrainedConfig, PreTrainedModel, Trainer
    from transformers import PreTrainedTokenizerBase as Tokenizer
    from triton.compiler import CompiledKernel
    from triton.runtime import JITFunction
    from trl import DPOTrainer, GRPOTrainer
    from vllm.config import ModelConfig, VllmConfig
    from vllm.v1.worker.gpu_worker import Worker
else:  # they stand only in annotations, and may not be installed
    Cache = PreTrainedConfig = PreTrainedModel = Tokenizer = Trainer = object
    DPOTrainer = GRPOTrainer = ModelConfig = VllmConfig = Worker = object
    CompiledKernel = JITFunction = object
