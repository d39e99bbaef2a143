"""The policy in one worker: find the sites as each model is built, and prove that they held."""

import functools
import importlib
import json
from typing import Any

import torch
from torch import nn

from fxprecision.aliases import Function, Layer, VllmConfig, Worker
from fxprecision.engines import adapter
from fxprecision.engines.layers import EngineSite
from fxprecision.engines.vllm import experts, hooks, layers, settings
from fxprecision.errors import PolicyError
from fxprecision.ir import dtypes
from fxprecision.patching import patch

_ROUNDED_WEIGHTS = (
    "its TRT-LLM expert kernel chooses by these logits, but rounds top-k weights to bf16"
)
_current: list["EngineAdapter"] = []  # the one at work in this process, while its models are built


class EngineAdapter(adapter.EngineAdapter):
    def __init__(self, config: VllmConfig) -> None:
        super().__init__(settings.resolve_into(config), "vLLM", hooks.logger())
        hooks.check()
        self._dtype, self._source = config.model_config.dtype, config.model_config
        self._contract = experts.contracted_dtype(self.policy)

    def fit_for_experts(self, engine_site: EngineSite) -> None:
        site, held = engine_site.site, engine_site.chain[-1]
        if self._contract is not None and self._contract[0] != held:
            wanted = self._contract[0]
            change = f"{dtypes.name(held)} to {dtypes.name(self._contract[0])}"
            if not self._contract[1]:
                raise PolicyError(
                    f"a contract forbids casting the logits of {site.module} from {change}"
                )
            engine_site.chain = (*engine_site.chain, wanted)
            self.say(f"a contract casts router logits from {change}")
        super().fit_for_experts(engine_site)

    def logits_dtype(self, gate: Layer) -> torch.dtype | None:
        engine_site = self.match_rule("router", gate.prefix, gate, self._dtype, gate.out_dtype)[1]
        return None if engine_site is None else engine_site.chain[-1]

    def adopt(self, model: nn.Module) -> None:
        """Take over a model that has been built, before its weights are loaded."""
        gate_class, head_class = hooks.find(*hooks.GATE), hooks.find(*hooks.HEAD)
        paths = {module: path for path, module in model.named_modules()}
        for module, path in paths.items():
            if isinstance(module, gate_class) and module not in self.sites:
                name = module.prefix or path
                found = self.match_rule("router", name, module, self._dtype, module.out_dtype)
                self.sites[module] = found
                if found[1] is not None:
                    layers.take_over_gate(module, found[1])
            elif isinstance(module, head_class) and module not in self.sites:
                self._adopt_head(model, module, path)
        for runner in (m for m in paths if isinstance(m, hooks.find(*hooks.RUNNER))):
            self._adopt_experts(model, runner, paths[runner])

    def _adopt_head(self, model: nn.Module, processor: Layer, path: str) -> None:
        """Take over a `LogitsProcessor`. For `targets` it has the name of its head."""
        found = adapter.head_beside(model, path, hooks.find(*hooks.TABLE))
        if found is None or processor.logits_as_input or not _stages().is_last_rank:
            return
        match_rule = self.match_rule("lm_head", *found, self._dtype, processor.head_dtype)
        self.sites[processor] = _, engine_site = match_rule
        if engine_site is not None:
            layers.take_over_head(processor, found[1], engine_site)

    def _adopt_experts(self, model: nn.Module, runner: Layer, path: str) -> None:
        gate, block = self._gate_of(model, runner, path)
        if gate is None:
            self.out_of_reach(model, block, runner, "is no GateLinear")
            return
        site, engine_site = self.sites[gate]
        if engine_site is None:
            return
        layers.prove_reads(runner, gate)
        if experts.rounds_the_weights(runner) and _ROUNDED_WEIGHTS not in site.notes:
            site.notes.append(_ROUNDED_WEIGHTS)
        if getattr(runner, "_fse_fuse_gate", False):
            self.findings.append(f"{site.weight} is fused with a shared expert's gate by vLLM")
        if (bias := experts.selection_bias_of(runner)) is not None:
            self.store_bias(model, bias, engine_site)
            if engine_site.bias_dtype == torch.float32 and experts.rounds_the_bias(runner):
                self.findings.append(
                    f"the expert kernel of {block} rounds its selection bias to bf16; choose "
                    "another --moe-backend, or set bias_dtype: bfloat16"
                )

    def _gate_of(self, model: nn.Module, runner: nn.Module, path: str) -> tuple[Layer | None, str]:
        """Return the gate of the nearest block with one and no other experts, and that block."""
        gate_class, runner_class = hooks.find(*hooks.GATE), hooks.find(*hooks.RUNNER)
        block = own = path.rpartition(".")[0]
        while block:
            inside = list(model.get_submodule(block).modules())
            if block != own and sum(isinstance(m, runner_class) for m in inside) > 1:
                break
            gates = [m for m in inside if m in self.sites and isinstance(m, gate_class)]
            if gates:
                held = getattr(runner, "gate", None)
                return held if held in gates else gates[0], block
            block = block.rpartition(".")[0]
        return None, own

    def loaded(self, model: nn.Module) -> None:
        """Stop for what is already known to be wrong, before the long warm-up."""
        self.check_loaded(_stages())
        for gate in self.unround_routers(self._source.model, self._source.revision):
            _keep_through_reloads(gate)
        wrappers = {getattr(module, "base_layer", None): module for module in model.modules()}
        for module, (site, engine_site) in self.sites.items():
            if engine_site is not None and site.role == "lm_head":
                layers.finish_after(wrappers.get(module, module), engine_site)

    def prove(self, worker: Worker) -> None:
        """Run whatever vLLM's warm-up has left out, and then judge all sites and contracts."""
        model = worker.get_model()
        if any(site.role == "router" for site in self.unseen(model)):
            worker.execute_dummy_batch()  # some configurations skip the model's warm-up
        for site in self.unseen(model):
            if site.role == "lm_head" and hasattr(model, "compute_logits"):
                x = torch.zeros(1, site.shape[1], dtype=self._dtype, device=worker.device)
                with torch.inference_mode():
                    model.compute_logits(x)
        self.judge_contracts()
        self.conclude(model, worker.vllm_config.scheduler_config.max_num_batched_tokens)


def _stages() -> Any:
    return importlib.import_module("vllm.distributed").get_pp_group()


def _keep_through_reloads(gate: Layer) -> None:
    """Both of vLLM's ways to reload would give a widened weight the dtype that it was built in."""
    hooks.find(*hooks.BUILT)(gate)
    if noted := getattr(weight := gate.weight, "_ckpt", None):
        layout = tuple(weight.shape), weight.stride(), weight.dtype, weight.storage_offset()
        weight._ckpt = noted[0], layout, *noted[2:]


def _adopt_then_record(record: Function, model: nn.Module) -> None:
    for each in _current:
        each.adopt(model)
    record(model)  # which notes each tensor's dtype, for reloading


@functools.cache
def _hook_model_building() -> None:
    patch(importlib.import_module(hooks.BUILT[0]), hooks.BUILT[1], _adopt_then_record)
    experts.follow_the_gates(
        lambda gate: _current[0].logits_dtype(gate) if _current else None,
        lambda note: _current[0].say(note) if _current else None,
    )


def install_policy(worker: Worker) -> None:
    """Wrap one worker's start-up, and give it `fxprecision_report` for `collective_rpc`."""
    own = EngineAdapter(worker.vllm_config)
    _hook_model_building()
    load, warm_up = worker.load_model, worker.compile_or_warm_up_model

    def load_model(*arguments: object, **named: object) -> Any:
        _current[:] = [own]
        try:
            result = load(*arguments, **named)
        finally:
            _current.clear()
        own.adopt(worker.get_model())  # in case a loader has built it in another way
        own.loaded(worker.get_model())
        return result

    def compile_or_warm_up_model(*arguments: object, **named: object) -> Any:
        result = warm_up(*arguments, **named)
        own.prove(worker)
        return result

    worker.load_model, worker.compile_or_warm_up_model = load_model, compile_or_warm_up_model
    worker.fxprecision_report = lambda: json.loads(own.report().to_json())
