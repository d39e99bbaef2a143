"""A rule for the body in one worker: vLLM schedules, caches and samples for a hosted model."""

import contextlib
import functools
import json
import sys
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from fxprecision.aliases import Function, Json, VllmConfig, Worker
from fxprecision.engines.adapter import publish
from fxprecision.engines.hosted import routing, startup_check
from fxprecision.engines.hosted.adapters import Adapters
from fxprecision.engines.hosted.building import from_checkpoint
from fxprecision.engines.hosted.model import Hosted
from fxprecision.engines.model_setup import setup_of
from fxprecision.engines.settings import Settings
from fxprecision.engines.vllm import hooks, last_line, lora
from fxprecision.engines.vllm.caches import Caches
from fxprecision.errors import CoverageError
from fxprecision.ir import dtypes
from fxprecision.kernels import whole_rows
from fxprecision.patching import replaced
from fxprecision.report.tables import Report

_log = hooks.logger()


class HostedForCausalLM(nn.Module):
    """The model that vLLM's runner calls. Its weights have their names in transformers."""

    supports_mrope = True

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        own, ranks = vllm_config.model_config, hooks.find(*hooks.RANKS)().device_group
        options = own.dtype, own.revision, own.trust_remote_code, own.hf_overrides or {}
        model = from_checkpoint(own.hf_config_path or own.model, ranks, *options)
        model.name_or_path = own.model
        self.hosted, self._config = Hosted(model), vllm_config
        self._modules.update(self.hosted.model._modules)
        for module in self.modules():  # no weight is repacked, so a reload may copy in place
            vars(module)["_skip_layerwise_reload"] = True
        self._ckpt_param_names = frozenset[str]()  # so vLLM need not note where each one lies
        self.adapters: Adapters | None = None

    def start(self, settings: Settings) -> Report:
        """Once the weights are in: bind the model, ask vLLM for its caches, and compile it."""
        config, hosted = self._config, self.hosted
        tokens = config.scheduler_config.max_num_batched_tokens
        report = startup_check.bind(
            hosted, settings.policy, config.model_config.max_model_len, tokens
        )
        with hooks.find(*hooks.CURRENT)(config):
            self._caches = Caches(hosted.layers, config)
        self.adapters = Adapters(hosted, tokens, hooks.find(*hooks.RANKS)().device_group)
        if (wanted := config.lora_config) is not None:
            dtype = getattr(torch, str(wanted.lora_dtype).removeprefix("torch."))
            self.adapters.make_room(wanted.max_loras, wanted.max_lora_rank, dtype)
        if hooks.extras_of(config).enable_return_routed_experts:
            self.routed_experts = nn.ModuleList(routing.follow(hosted))  # where vLLM finds them
        if not config.model_config.enforce_eager:
            report.notes += self._speed_up(tokens)
        return report

    def _speed_up(self, tokens: int) -> list[str]:
        """Compile the layers, and choose among vLLM's CUDA graphs. Returns what falls short."""
        compilation = self._config.compilation_config
        compilation.use_breakable_cudagraph = True  # piecewise graphs without vLLM's compiler
        slow = startup_check.speed_up(self.hosted, tokens, bool(self._config.optimization_level))
        if slow and (mode := compilation.cudagraph_mode).name != "NONE":
            compilation.cudagraph_mode = type(mode).PIECEWISE if slow.in_pieces else type(mode).NONE
        return [slow.why] if slow else []

    def forward(self, input_ids: Tensor, positions: Tensor, **_: object) -> Tensor:
        self._caches.begin()
        return self.hosted.hidden_states(input_ids, positions, self._caches)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self.hosted.logits(hidden_states)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        return self.hosted.weights.load(self.adapters.others(weights) if self.adapters else weights)

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return self.hosted.model.get_input_embeddings()(input_ids)

    def get_mrope_input_positions(
        self, input_tokens: list[int], mm_features: object
    ) -> tuple[Tensor, int]:
        axes = getattr(self._config.model_config, "mrope_num_dims", 3)
        return torch.arange(len(input_tokens), device="cpu").expand(axes, -1), 0

    def get_mamba_state_copy_funcs(self, kinds: object) -> dict[object, tuple[Function, ...]]:
        return self._caches.copiers()

    def setup(self) -> Json:
        """Return what a trainer must match. It is the entry "hosted" of the worker's report."""
        model, main = self.hosted.model, self._config.model_config.dtype
        held = (*model.named_parameters(), *model.named_buffers())
        return {
            "described": setup_of(model),
            "dtype": dtypes.name(main),
            "in_fp32": [name for name, tensor in held if tensor.dtype == torch.float32 != main],
            "adaptable": list(self.adapters.layers if self.adapters else ()),
        }


def _log_probs(logits: Tensor, token_ids: Tensor) -> Tensor:
    """By torch's own kernel, as in a trainer. vLLM's rounds otherwise."""
    return whole_rows.log_softmax(logits, torch.float32).gather(-1, token_ids.long())


@contextlib.contextmanager
def _with_torchs_log_probs(samplers: list[ModuleType]) -> Iterator[None]:
    """Only for one call, since the process may hold an engine with no policy too."""
    with contextlib.ExitStack() as stack:
        for module in samplers:
            stack.enter_context(replaced(module, hooks.LOG_PROBS, _log_probs))
        yield


def _capture_again(worker: Worker) -> None:
    """Replace the CUDA graphs, as vLLM does when its ranks change. The caches stay as they are."""
    graphs = getattr(worker.model_runner, "cudagraph_manager", None)
    if graphs is not None and graphs.needs_capture():
        worker.elastic_ep_executor._release_cuda_graphs()
        with hooks.find(*hooks.CURRENT)(worker.vllm_config):
            worker.model_runner.capture_model()


def install_policy(worker: Worker, settings: Settings) -> None:
    """Have one worker load the hosted model, and give it `fxprecision_report`."""
    config, load, warm_up = worker.vllm_config, worker.load_model, worker.compile_or_warm_up_model
    hooks.find(*hooks.ARCHITECTURE)
    (module, name, _), reports = hooks.ARCHITECTURE, []

    def load_model(*arguments: object, **named: object) -> None:
        chosen, runner = (HostedForCausalLM, config.model_config.architecture), worker.model_runner
        config.compilation_config.mode = type(config.compilation_config.mode).NONE  # vLLM's own
        with last_line.telling(config):
            with (
                replaced(sys.modules[module], name, lambda _: chosen),
                replaced(runner, "load_lora_model", lambda model, *_: model),
                # The routers are not yet known. The runner looks again once it has its caches.
                replaced(hooks.extras_of(config), "enable_return_routed_experts", False),
            ):
                load(*arguments, **named)
            if not isinstance(model := worker.get_model(), HostedForCausalLM):
                raise CoverageError("this load_format builds its own model; set load_format='auto'")
            reports.append(model.start(settings))
        if (wanted := config.lora_config) is not None and model.adapters:
            runner.lora_manager = lora.Manager(
                model.adapters, wanted.max_loras, wanted.max_cpu_loras
            )
        for note in reports[0].notes:
            _log.warning("fxprecision: %s", note)

    def compile_or_warm_up_model(*arguments: object, **named: object) -> Any:
        result = warm_up(*arguments, **named)
        publish(reports[0], settings, config.scheduler_config.max_num_batched_tokens, _log)
        return result

    def execute_model(execute: Function, *arguments: object, **named: object) -> Any:
        if (adapters := worker.get_model().adapters).has_grown:
            adapters.has_grown = False
            _capture_again(worker)
        return execute(*arguments, **named)

    worker.execute_model = functools.partial(execute_model, worker.execute_model)
    worker.load_model, worker.compile_or_warm_up_model = load_model, compile_or_warm_up_model
    worker.sample_tokens = _with_torchs_log_probs(hooks.samplers())(worker.sample_tokens)
    worker.fxprecision_report = lambda: {
        **json.loads(reports[0].to_json()),
        "hosted": worker.get_model().setup(),
    }
