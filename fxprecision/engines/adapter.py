"""The policy in one process of a serving engine: its sites, its findings and its report."""

import functools
from logging import Logger
from typing import Any

import torch
from torch import Tensor, nn

from fxprecision.aliases import Args, Function, Kwargs, Layer
from fxprecision.binding.plan import storage
from fxprecision.engines import layers
from fxprecision.engines.layers import QUANTISED, EngineSite, site_under_policy
from fxprecision.engines.settings import Settings
from fxprecision.errors import CoverageError, PolicyError
from fxprecision.ir import dtypes
from fxprecision.kernels import dispatch
from fxprecision.passes.findings import unmatched_rules
from fxprecision.policy.model import body_rules, rule_for
from fxprecision.report.sites import Site
from fxprecision.report.tables import Dump, Report
from fxprecision.semantics import calls, contracts, names, selection_bias
from fxprecision.tracing import checkpoints, rounded


class EngineAdapter:
    """Each engine's subclass finds the layers, and runs them for the proof.

    Attributes:
        sites: For each layer: its site and, unless that is skipped, what runs it under its rule.
        findings: What will stop the engine.
    """

    def __init__(self, settings: Settings, engine: str, log: Logger) -> None:
        self.settings, self.policy, self.engine, self._log = settings, settings.policy, engine, log
        self.sites: dict[nn.Module, tuple[Site, EngineSite | None]] = {}
        self.notes, self.findings = list[str](), list[str]()
        self._biases: list[tuple[EngineSite, Tensor]] = []
        self._met: set[str] = set()
        if body_rules(self.policy):
            self.say(
                f"the body runs on {engine}'s batch-invariant kernels. {engine} then agrees with "
                "itself in any batch, but will not have a trainer's bits"
            )
        contracts.intercept_functions(self.policy)
        for op in contracts.by_op(self.policy).values():
            if op.contract.is_function:
                contracts.intercepted[op.contract.op].everywhere[:] = [
                    functools.partial(self._under_contract, op)
                ]
        self.judge_contracts(set(contracts.intercepted))  # so far, only that they exist

    def say(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)
            self._log.warning("fxprecision: %s", note)

    def _under_contract(
        self, op: contracts.OpContract, function: Function, args: Args, kwargs: Kwargs
    ) -> Any:
        call, eager = calls.Call(op.contract.op, args, kwargs), not torch.compiler.is_compiling()
        self._met.add(op.contract.op)
        for name, value, held, wanted in contracts.mismatches(op, call, calls.tensor_of):
            call = contracts.replaced(op, call, name, value.to(wanted))
            if eager and not dtypes.holds(wanted, held):
                change = f"{name!r} from {dtypes.name(held)} to {dtypes.name(wanted)}"
                self.say(f"the contract of {op.contract.name()} casts {change}, which loses bits")
        return function(*call.args, **call.kwargs)

    def judge_contracts(self, met: set[str] | None = None) -> None:
        """Warn of each contract whose function has not been called, or raise for a strict one."""
        why = f"{self.engine} has not called it"
        unmet = contracts.unmet(self.policy, self._met if met is None else met, why)
        for line in contracts.warnings_for({c: line for c, line in unmet.items() if c.is_function}):
            self.say(line)

    def match_rule(
        self, role: str, path: str, layer: Layer, dtype: torch.dtype, result: torch.dtype | None
    ) -> tuple[Site, EngineSite | None]:
        """Match a layer to its rule. `dtype` is the model's, and `result` the layer's if any."""
        quantised = layers.is_quantised(layer)
        weight = dtype if quantised else layer.weight.dtype
        held = {"input": dtype, "weight": weight, "logits": result or weight}
        shape: Any = (0, 0) if quantised else tuple(layer.weight.shape)
        before = {part: dtypes.name(each) for part, each in held.items()}
        evidence = [f"{self.engine}'s {type(layer).__name__}"]
        site = Site(role, f"{path}.weight", path, evidence, shape, before)
        engine_site = site_under_policy(site, self.settings, self.engine, quantised)
        if engine_site is not None and role == "router":
            self.fit_for_experts(engine_site)
            site.after["logits"] = dtypes.name(engine_site.chain[-1])
        return site, engine_site

    def fit_for_experts(self, engine_site: EngineSite) -> None:
        if engine_site.chain[-1] == torch.float64:
            raise PolicyError(
                f"{engine_site.site.module}: {self.engine}'s expert kernels take no float64 logits"
            )
        if engine_site.rule.batch_invariant:
            engine_site.site.notes.append(
                f"batch invariance covers its logits, but not {self.engine}'s routing after them"
            )

    def out_of_reach(self, model: nn.Module, block: str, reader: nn.Module, why: str) -> None:
        """Note a block whose router is out of our reach. That is a finding if a rule covers it."""
        children = model.get_submodule(block).named_children()
        name = next((n for n, _ in children if names.like_a_router(n)), "gate")
        site = Site("router", f"{block}.{name}.weight", f"{block}.{name}", [], (0, 0), {})
        self.sites.setdefault(reader, (site, None))
        if rule_for(self.policy, "router", site.module):
            self.findings.append(
                f"the router of {block} {why}, so the policy cannot reach it; give the policy no "
                "rule for routers, or name it under `ignore`"
            )

    def store_bias(self, model: nn.Module, bias: Tensor, engine_site: EngineSite) -> None:
        """Before loading, give a selection bias its rule's dtype."""
        site, dtype = engine_site.site, engine_site.bias_dtype
        state = {} if bias.is_meta else model.state_dict(keep_vars=True)
        owners = [(name, tensor) for name, tensor in state.items() if tensor.is_set_to(bias)]
        if dtype is not None and bias.dtype != dtype:
            if not owners or dtype == torch.float64:
                raise PolicyError(
                    f"cannot load the selection bias of {site.module} as {dtypes.name(dtype)}"
                )
            values = bias.data.to(dtype)
            for tensor in (bias, *(tensor for _, tensor in owners)):
                tensor.data = values
        site.selection_bias = owners[0][0] if owners else "e_score_correction_bias"
        self._biases.append((engine_site, bias))

    def unround_routers(self, checkpoint: str, revision: str | None) -> list[nn.Module]:
        """Give each gate that loading has rounded its fp32 weight back, and return those gates."""
        gates = {m: own for m, (site, own) in self.sites.items() if own and site.role == "router"}
        stored, found = checkpoints.index_of(checkpoint, revision) if gates else {}, {}
        for gate, engine_site in gates.items():
            weight = gate.get_parameter("weight")
            if each := rounded.router(stored, engine_site.site.weight, weight, engine_site.rule):
                found[gate], engine_site.site.after["weight"] = each, "float32"
        storage.unround(list(found.values()))
        self.notes += rounded.notes_on(list(found.values()))
        return list(found)

    def check_loaded(self, stages: Any) -> None:
        """Stop for what is already known to be wrong. `stages` is the pipeline's process group."""
        sites = [site for site, _ in self.sites.values()]
        every: list[list[Site]] = [sites] * stages.world_size
        if stages.world_size > 1:  # a stage holds only some of the layers
            torch.distributed.all_gather_object(every, sites, group=stages.cpu_group)
        found = self.findings + unmatched_rules(self.policy, [s for each in every for s in each])
        if found:
            raise CoverageError(dict.fromkeys(found))
        for site in (site for site in sites if site.reason == QUANTISED):
            self.say(f"{site.weight} is skipped: {site.reason}")
        for engine_site, bias in self._biases:
            name = engine_site.site.selection_bias or ""
            warning = selection_bias.warning(name, bias, engine_site.rule)
            if warning and bias.dtype in dtypes.HALVES:
                self.say(warning)

    def unseen(self, model: nn.Module) -> list[Site]:
        """Return the model's sites that have not yet run under the policy."""
        pairs = [self.sites[module] for module in model.modules() if module in self.sites]
        return [site for site, own in pairs if own is not None and not own.kernels]

    def report(self) -> Report:
        for site, engine_site in self.sites.values():
            if engine_site is not None:
                site.kernel = "; ".join(dict.fromkeys(engine_site.kernels)) or "not run yet"
        return Report(self.policy, [site for site, _ in self.sites.values()], self.notes)

    def conclude(self, model: nn.Module, most_tokens: int) -> None:
        """After the warm-up, every matched site of the model must have run under the policy."""
        if unseen := self.unseen(model):
            raise CoverageError(
                f"{site.weight} ran outside the policy in {self.engine}'s warm-up: the model reads "
                "that weight itself, or never calls its layer; name it under `ignore` to go on"
                for site in unseen
            )
        publish(self.report(), self.settings, most_tokens, self._log)


def publish(report: Report, settings: Settings, most_tokens: int, log: Logger) -> None:
    """Build the kernels of every token count, so that no request waits, and log the report."""
    with torch.inference_mode():
        dispatch.warm_up(most_tokens)
    log.info("fxprecision: %s", report)
    if settings.dump:
        Dump(settings.dump).report(report)


def head_beside(
    model: nn.Module, processor: str, table: type[nn.Module]
) -> tuple[str, nn.Module] | None:
    """Return the path and the layer of the head that a logits processor is given, if it has one.

    A tied head is the embedding, and for `targets` it is still called `lm_head`.
    """
    parent = processor.rpartition(".")[0]
    found = model.get_submodule(parent).named_modules(remove_duplicate=False)
    tables = [(name, module) for name, module in found if isinstance(module, table)]
    heads = [pair for pair in tables if type(pair[1]) is not table or "head" in pair[0]]
    if not tables:
        return None
    name, head = heads[0] if heads else ("lm_head", tables[0][1])
    return f"{parent}.{name}".lstrip("."), head
