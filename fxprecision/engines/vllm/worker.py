"""The policy in one worker: find the sites as each model is built, and prove that they held."""

import functools
import importlib
import json
from typing import Any

import torch
from torch import nn

from fxprecision.engines.governed import QUANTISED, Governed, govern_site
from fxprecision.engines.vllm import experts, hooks, layers, settings
from fxprecision.errors import CoverageError, PolicyError
from fxprecision.ir import dtypes
from fxprecision.kernels import dispatch
from fxprecision.passes.findings import unmatched_rules
from fxprecision.policy.model import rule_for
from fxprecision.report.dumps import Dump
from fxprecision.report.sites import Site
from fxprecision.report.tables import Report
from fxprecision.semantics import names, selection_bias

_current: list["Governor"] = []  # the one at work in this process, while its models are built


def _log() -> Any:
    return importlib.import_module("vllm.logger").init_logger("vllm.fxprecision")


class Governor:
    def __init__(self, config: Any) -> None:
        self._settings = settings.resolve_into(config)
        self.policy = self._settings.policy
        hooks.check()
        self._dtype = config.model_config.dtype
        self._contract = experts.contracted_dtype(self.policy)
        self.sites: dict[nn.Module, tuple[Site, Governed | None]] = {}
        self.notes: list[str] = []
        self._findings: list[str] = []
        self._biases: list[tuple[Governed, torch.Tensor]] = []

    def say(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)
            _log().warning("fxprecision: %s", note)

    def _judged(
        self, role: str, path: str, layer: Any, result: Any
    ) -> tuple[Site, Governed | None]:
        """Return a layer's site and, unless it is skipped, what governs it."""
        quantised = layers.is_quantised(layer)
        weight = self._dtype if quantised else layer.weight.dtype
        held = {"input": self._dtype, "weight": weight, "logits": result or weight}
        shape = (0, 0) if quantised else tuple(layer.weight.shape)
        before = {part: dtypes.name(dtype) for part, dtype in held.items()}
        site = Site(role, f"{path}.weight", path, [f"vLLM's {type(layer).__name__}"], shape, before)  # type: ignore[arg-type]
        governed = govern_site(site, self._settings, "vLLM", quantised)
        if governed is not None and role == "router":
            self._fit_for_experts(governed)
            site.after["logits"] = dtypes.name(governed.chain[-1])
        return site, governed

    def _fit_for_experts(self, governed: Governed) -> None:
        site, held = governed.site, governed.chain[-1]
        if self._contract is not None and self._contract[0] != held:
            wanted = self._contract[0]
            change = f"{dtypes.name(held)} to {dtypes.name(self._contract[0])}"
            if not self._contract[1]:
                raise PolicyError(
                    f"a contract forbids casting the logits of {site.module} from {change}"
                )
            governed.chain = (*governed.chain, wanted)
            self.say(f"a contract casts router logits from {change}")
        if governed.chain[-1] == torch.float64:
            raise PolicyError(f"{site.module}: vLLM's expert kernels take no float64 logits")
        if governed.rule.batch_invariant:
            site.notes.append(
                "batch invariance covers its logits, but not vLLM's routing after them"
            )

    def logits_dtype(self, gate: Any) -> torch.dtype | None:
        governed = self._judged("router", gate.prefix, gate, gate.out_dtype)[1]
        return None if governed is None else governed.chain[-1]

    def adopt(self, model: nn.Module) -> None:
        """Govern a model that has been built, before its weights are loaded."""
        gate_class, head_class = hooks.find(*hooks.GATE), hooks.find(*hooks.HEAD)
        paths = {module: path for path, module in model.named_modules()}
        for module, path in paths.items():
            if isinstance(module, gate_class) and module not in self.sites:
                found = self._judged("router", module.prefix or path, module, module.out_dtype)
                self.sites[module] = found
                if found[1] is not None:
                    layers.govern_gate(module, found[1])
            elif isinstance(module, head_class) and module not in self.sites:
                self._adopt_head(model, module, path)
        for runner in (m for m in paths if isinstance(m, hooks.find(*hooks.RUNNER))):
            self._adopt_experts(model, runner, paths[runner])

    def _adopt_head(self, model: nn.Module, processor: Any, path: str) -> None:
        """Govern a `LogitsProcessor`. For `targets` it takes the name of the head beside it."""
        parent, table = path.rpartition(".")[0], hooks.find(*hooks.TABLE)
        found = model.get_submodule(parent).named_modules(remove_duplicate=False)
        tables = [(name, module) for name, module in found if isinstance(module, table)]
        last_stage = importlib.import_module("vllm.distributed").get_pp_group().is_last_rank
        if not tables or processor.logits_as_input or not last_stage:
            return
        heads = [pair for pair in tables if type(pair[1]) is not table or "head" in pair[0]]
        name, head = heads[0] if heads else ("lm_head", tables[0][1])
        self.sites[processor] = found_site = self._judged(
            "lm_head", f"{parent}.{name}".lstrip("."), head, processor.head_dtype
        )
        if found_site[1] is not None:
            layers.govern_head(processor, head, found_site[1])

    def _adopt_experts(self, model: nn.Module, runner: Any, path: str) -> None:
        gate, block = self._gate_of(model, runner, path)
        if gate is None:
            children = model.get_submodule(block).named_children()
            name = next((n for n, _ in children if names.like_a_router(n)), "gate")
            site = Site("router", f"{block}.{name}.weight", f"{block}.{name}", [], (0, 0), {})
            self.sites.setdefault(runner, (site, None))
            if rule_for(self.policy, "router", site.module):
                self._findings.append(
                    f"the router of {block} is no GateLinear, so the policy cannot reach it; "
                    "give the policy no rule for routers, or name it under `ignore`"
                )
            return
        site, governed = self.sites[gate]
        if governed is None:
            return
        if getattr(runner, "_fse_fuse_gate", False):
            self._findings.append(f"{site.weight} is fused with a shared expert's gate by vLLM")
        if (bias := experts.selection_bias_of(runner)) is not None:
            site.selection_bias = experts.store_bias(model, bias, governed.bias_dtype, site.module)
            self._biases.append((governed, bias))
            if governed.bias_dtype == torch.float32 and experts.rounds_the_bias(runner):
                self._findings.append(
                    f"the expert kernel of {block} rounds its selection bias to bf16; choose "
                    "another --moe-backend, or set bias_dtype: bfloat16"
                )

    def _gate_of(self, model: nn.Module, runner: nn.Module, path: str) -> tuple[Any, str]:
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
        sites = [site for site, _ in self.sites.values()]
        group = importlib.import_module("vllm.distributed").get_pp_group()
        stages: list[Any] = [sites] * group.world_size
        if group.world_size > 1:  # a stage of a pipeline holds only some of the layers
            torch.distributed.all_gather_object(stages, sites, group=group.cpu_group)
        findings = self._findings + unmatched_rules(
            self.policy, [s for each in stages for s in each]
        )
        if findings:
            raise CoverageError(dict.fromkeys(findings))
        wrappers = {getattr(module, "base_layer", None): module for module in model.modules()}
        for module, (site, governed) in self.sites.items():
            if site.reason == QUANTISED:
                self.say(f"{site.weight} is skipped: {site.reason}")
            elif governed is not None and site.role == "lm_head":
                layers.finish_after(wrappers.get(module, module), governed)
        for governed, bias in self._biases:
            name = governed.site.selection_bias or ""
            complaint = selection_bias.complaint(name, bias, governed.rule)
            if complaint and bias.dtype in dtypes.HALVES:
                self.say(complaint)

    def unseen(self, model: nn.Module) -> list[Site]:
        """Return the model's sites that have not yet run under the policy."""
        pairs = [self.sites[module] for module in model.modules() if module in self.sites]
        return [site for site, governed in pairs if governed is not None and not governed.kernels]

    def report(self) -> Report:
        for site, governed in self.sites.values():
            if governed is not None:
                site.kernel = "; ".join(dict.fromkeys(governed.kernels)) or "not run yet"
        return Report(self.policy, [site for site, _ in self.sites.values()], self.notes)

    def prove(self, worker: Any) -> None:
        """After the warm-up, every matched site of the model must have run under the policy.

        Then the kernels of every other token count are built, so that no request waits for one.
        """
        model = worker.get_model()
        if any(site.role == "router" for site in self.unseen(model)):
            worker.execute_dummy_batch()  # some configurations skip the model's warm-up
        for site in self.unseen(model):
            if site.role == "lm_head" and hasattr(model, "compute_logits"):
                x = torch.zeros(1, site.shape[1], dtype=self._dtype, device=worker.device)
                with torch.inference_mode():
                    model.compute_logits(x)
        if unseen := self.unseen(model):
            raise CoverageError(
                f"{site.weight} ran outside the policy in vLLM's warm-up: the model reads that "
                "weight itself, or never calls its layer; name it under `ignore` to go on"
                for site in unseen
            )
        with torch.inference_mode():
            dispatch.warm_up(worker.vllm_config.scheduler_config.max_num_batched_tokens)
        report = self.report()
        _log().info("fxprecision: %s", report)
        if self._settings.dump:
            Dump(self._settings.dump).report(report)


@functools.cache
def _hook_model_building() -> None:
    module = importlib.import_module(hooks.BUILT[0])
    record = hooks.find(*hooks.BUILT)

    @functools.wraps(record)
    def adopt_then_record(model: nn.Module) -> None:
        for governor in _current:
            governor.adopt(model)
        record(model)  # which notes each tensor's dtype, for reloading

    setattr(module, hooks.BUILT[1], adopt_then_record)
    experts.follow_the_gates(
        lambda gate: _current[0].logits_dtype(gate) if _current else None,
        lambda note: _current[0].say(note) if _current else None,
    )


def govern(worker: Any) -> None:
    """Wrap one worker's start-up, and give it `fxprecision_report` for `collective_rpc`."""
    governor = Governor(worker.vllm_config)
    _hook_model_building()
    load, warm_up = worker.load_model, worker.compile_or_warm_up_model

    def load_model(*arguments: Any, **named: Any) -> Any:
        _current[:] = [governor]
        try:
            result = load(*arguments, **named)
        finally:
            _current.clear()
        governor.adopt(worker.get_model())  # in case a loader has built it in another way
        governor.loaded(worker.get_model())
        return result

    def compile_or_warm_up_model(*arguments: Any, **named: Any) -> Any:
        result = warm_up(*arguments, **named)
        governor.prove(worker)
        return result

    worker.load_model, worker.compile_or_warm_up_model = load_model, compile_or_warm_up_model
    worker.fxprecision_report = lambda: json.loads(governor.report().to_json())
