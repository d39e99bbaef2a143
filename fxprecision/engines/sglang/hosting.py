"""A rule for the body in one scheduler: SGLang batches, caches and samples for a hosted model."""

import functools
import json
import logging
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from fxprecision.aliases import Function, Layer
from fxprecision.engines.adapter import publish
from fxprecision.engines.hosted import building, routing, startup_check
from fxprecision.engines.hosted.model import Hosted
from fxprecision.engines.settings import Settings
from fxprecision.engines.sglang import hooks
from fxprecision.engines.sglang.caches import Backend, Batch, Caches, Runner
from fxprecision.engines.sglang.options import stop
from fxprecision.errors import CoverageError

_log = logging.getLogger("sglang.fxprecision")


class _Logits(hooks.find(*hooks.HEAD)):  # type: ignore[misc]
    """SGLang picks the tokens that need logits, and the hosted model computes them."""

    def _get_logits(
        self,
        hidden: Tensor,
        hosted: Hosted,
        step: Any,
        embedding_bias: None = None,
        use_logits_buffer: bool = True,
    ) -> Tensor:
        return self._copy_logits_to_buffer(hosted.logits(hidden), step, use_logits_buffer)


class HostedForCausalLM(nn.Module):
    """The model that SGLang's runner calls. Its weights have their names in transformers."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        given = hooks.find(*hooks.STAGES)().tp_group.device_group, config.dtype, config.revision
        trust = hooks.find(*hooks.MODEL_OPTIONS)().trust_remote_code
        model = building.from_checkpoint(
            config.model_path, *given, trust, config.model_override_args
        )
        self.hosted, self.config = Hosted(model), config.hf_config
        self._modules.update(model._modules)
        self.logits_processor: Layer = _Logits(config.hf_text_config, skip_all_gather=True)
        self.logits_processor.input_logprob_processor.enable_fast_input_logprobs = False

    def start(self, runner: Runner, settings: Settings) -> None:
        """Once the weights are in: bind the model, size its caches, and compile it."""
        options, hosted = hooks.find(*hooks.OPTIONS)(), self.hosted
        tokens = hooks.find(*hooks.SCHEDULE)().max_prefill_tokens
        self.report = startup_check.bind(
            hosted, settings.policy, runner.model_config.context_len, tokens
        )
        self._caches = Caches(hosted.layers, runner)
        if options.features.enable_return_routed_experts:
            self._routed_experts = routing.follow(hosted)
            for choices in self._routed_experts:
                choices.capture_fn = functools.partial(_capture, choices.layer_id)
        slow = (
            None
            if runner.server_args.disable_decode_cuda_graph
            else startup_check.speed_up(hosted, tokens)
        )
        self.takes_graphs = slow is None
        self.report.notes += [slow.why] if slow else []
        runner.sampler.enable_deterministic = True  # it then takes log-probs by `log_softmax`
        for note in self.report.notes:
            _log.warning("fxprecision: %s", note)
        publish(self.report, settings, tokens, _log)

    @torch.no_grad()
    def forward(
        self, input_ids: Tensor, positions: Tensor, forward_batch: Batch, **_: object
    ) -> Any:
        with torch.inference_mode():  # as it was compiled. The sampler writes over the logits
            self._caches.begin(forward_batch)
            hidden = self.hosted.hidden_states(input_ids, positions, self._caches)
        return self.logits_processor(input_ids, hidden, self.hosted, forward_batch)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        return self.hosted.weights.load(weights)


def _capture(layer: int, ids: Tensor) -> None:
    if (capturer := hooks.find(*hooks.CAPTURER)()) is not None:
        capturer.capture(layer, ids)


def around_architecture(find: Function, model_config: Any) -> tuple[type, str]:
    return HostedForCausalLM, model_config.hf_config.architectures[0]


def around_building(build: Function, model_config: Any, *_: object, **__: object) -> nn.Module:
    return HostedForCausalLM(model_config)


def around_loading(load: Function, runner: Runner) -> None:
    try:
        load(runner)
        runner.model.start(runner, Settings.read({}))
    except CoverageError as error:
        raise stop(error.findings) from error.__cause__


def around_backends(build: Function, *, model_runner: Runner) -> object:
    names = {f"{phase}_attention_backend_str": "fxprecision" for phase in ("prefill", "decode")}
    return hooks.find(*hooks.BACKENDS)(attn_backend=Backend(model_runner), **names)


def around_graphs(
    capture: Function, runner: Runner, capture_decode_cuda_graph: bool = True
) -> None:
    capture(runner, capture_decode_cuda_graph and runner.model.takes_graphs)


def report_of(scheduler: Any) -> object:
    return json.loads(scheduler.tp_worker.model_runner.model.report.to_json())
