"""A rule for the body in one worker: vLLM schedules, caches and samples for a hosted model."""

import contextlib
import json
import sys
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM

from fxprecision.aliases import ModelConfig, PreTrainedModel, VllmConfig, Worker
from fxprecision.engines.adapter import publish
from fxprecision.engines.hosted import startup_check
from fxprecision.engines.hosted.model import Hosted, KeysAndValues, blank
from fxprecision.engines.hosted.pages import Pages, Request
from fxprecision.engines.settings import Settings
from fxprecision.engines.vllm import hooks
from fxprecision.engines.vllm.settings import remedy
from fxprecision.errors import CoverageError, PolicyError, first_line
from fxprecision.kernels import whole_rows
from fxprecision.patching import replaced

_log, _context = hooks.logger(), hooks.find(*hooks.CONTEXT)


class _Builder(hooks.find(*hooks.BUILDER)):  # type: ignore[misc]
    def __init__(self, *arguments: object, **named: object) -> None:  # abstract in vLLM
        super().__init__(*arguments, **named)

    def build(self, common_prefix_len: int, common_attn_metadata: object, **_: object) -> Any:
        return common_attn_metadata


class _Unused:
    """Stands where an attention layer keeps its kernel. The hosted model attends for itself."""

    supports_quant_query_input = False

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def process_weights_after_loading(self, *_: object) -> None:
        pass


class _Backend(hooks.find(*hooks.BACKEND)):  # type: ignore[misc]
    """Has vLLM allocate pages in which a token's heads lie together, and hand over its tables."""

    get_name = staticmethod(lambda: "CUSTOM")
    get_impl_cls = staticmethod(lambda: _Unused)
    get_builder_cls = staticmethod(lambda: _Builder)
    supported_kv_cache_layouts = staticmethod(lambda: (hooks.find(*hooks.LAYOUT),))


def _built(config: ModelConfig) -> PreTrainedModel:
    """Return the model as a trainer would build it, with any `hf_overrides` as its options."""
    trust = {"trust_remote_code": config.trust_remote_code}
    overrides = config.hf_overrides if isinstance(config.hf_overrides, dict) else {}
    try:
        source = config.hf_config_path or config.model
        own = AutoConfig.from_pretrained(source, revision=config.revision, **trust, **overrides)
        own = config.hf_overrides(own) if callable(config.hf_overrides) else own
        device = torch.get_default_device()
        model = blank(AutoModelForCausalLM, own, device, dtype=config.dtype, **trust)
    except (ValueError, OSError, ImportError) as error:
        raise CoverageError(
            f"transformers cannot build this model ({first_line(error)})"
        ) from error
    model.name_or_path = config.model  # where `apply` looks for routers that were saved in fp32
    return model


def _cache_for(index: int, kept: KeysAndValues | None) -> nn.Module | None:
    """Return an attention layer that never runs, and to which vLLM gives one layer's pages."""
    if kept is None:
        return None
    named = {"prefix": f"model.layers.{index}.attn", "head_size_v": kept.value_width}
    attention = hooks.find(*hooks.ATTENTION)
    return attention(kept.heads, kept.key_width, 1.0, attn_backend=_Backend, **named)


def _pages_of(layer: Any, steps: dict[str, Any]) -> Pages:
    step = steps[layer.layer_name]
    return Pages(layer.kv_cache.transpose(1, 2), step.block_table_tensor, step.slot_mapping)


class HostedForCausalLM(nn.Module):
    """The model that vLLM's runner calls. Its weights have their names in transformers."""

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        self.hosted = Hosted(_built(vllm_config.model_config))
        self._modules.update(self.hosted.model._modules)
        for module in self.modules():  # no weight is repacked, so a reload may copy in place
            vars(module)["_skip_layerwise_reload"] = True
        self._caches = [_cache_for(*pair) for pair in enumerate(self.hosted.layers)]

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return self.hosted.model.get_input_embeddings()(input_ids)

    def forward(self, input_ids: Tensor, positions: Tensor, **_: object) -> Tensor:
        if not (steps := _context().attn_metadata):
            return self.hosted.without_a_cache(input_ids)
        pages = [None if layer is None else _pages_of(layer, steps) for layer in self._caches]
        step = next(iter(steps.values()))
        starts, lengths = step.query_start_loc_cpu.tolist(), step.seq_lens.tolist()
        requests = [
            Request(max(0, lengths[row] - new), new, starts[row], row)
            for row in range(step.num_reqs)
            if (new := starts[row + 1] - starts[row])
        ]
        return self.hosted.hidden_states(input_ids, requests, pages)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self.hosted.logits(hidden_states)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        return self.hosted.weights.load(weights)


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


def install_policy(worker: Worker, settings: Settings) -> None:
    """Have one worker load the hosted model, and give it `fxprecision_report`."""
    config, load, warm_up = worker.vllm_config, worker.load_model, worker.compile_or_warm_up_model
    hooks.find(*hooks.ARCHITECTURE)
    (module, name, _), reports = hooks.ARCHITECTURE, []

    def load_model(*arguments: object, **named: object) -> None:
        chosen = HostedForCausalLM, config.model_config.architecture
        try:
            with replaced(sys.modules[module], name, lambda _: chosen):
                load(*arguments, **named)
            if not isinstance(model := worker.get_model(), HostedForCausalLM):
                raise PolicyError(f"this load_format builds its own model. {remedy()}")
            longest = config.model_config.max_model_len
            reports.append(startup_check.bind(model.hosted, settings.policy, longest))
        except CoverageError as error:
            raise CoverageError([*error.findings, remedy()]) from error.__cause__
        for note in reports[0].notes:
            _log.warning("fxprecision: %s", note)

    def compile_or_warm_up_model(*arguments: object, **named: object) -> Any:
        result = warm_up(*arguments, **named)
        publish(reports[0], settings, config.scheduler_config.max_num_batched_tokens, _log)
        return result

    worker.load_model, worker.compile_or_warm_up_model = load_model, compile_or_warm_up_model
    worker.sample_tokens = _with_torchs_log_probs(hooks.samplers())(worker.sample_tokens)
    worker.fxprecision_report = lambda: json.loads(reports[0].to_json())
