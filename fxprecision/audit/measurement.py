"""Running batches through a model and its sites, and tallying what each policy gets wrong."""

import copy
import functools
import gc
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Graph, Node

from fxprecision._torch import nn_modules
from fxprecision.audit import whole_model
from fxprecision.audit.gguf_cost import File
from fxprecision.audit.loading import Batch
from fxprecision.audit.metrics import LogitErrors, Rate, Share, Spread, refuse_nan
from fxprecision.binding.plan import placement
from fxprecision.binding.runtime.wrapper import Planned
from fxprecision.errors import InputError, first_line
from fxprecision.kernels import timing
from fxprecision.passes import apply_policy, runner
from fxprecision.passes.context import Context, Found
from fxprecision.passes.graph import nodes
from fxprecision.passes.graph.boundaries import choices_of
from fxprecision.passes.graph.nodes import call_of
from fxprecision.policy.model import ROLES, Policy, Rule, rule_for
from fxprecision.semantics import region
from fxprecision.semantics.matmuls import Gemm
from fxprecision.tracing import recording
from fxprecision.tracing.recording import RecordedView, Recorder


class Outcome(NamedTuple):
    logits: Tensor | None = None  # a head's
    ids: Tensor | None = None  # a router's, as [tokens, chosen]
    ranked: Tensor | None = None  # the numbers that the ids were chosen by


def modules_of(found: Found) -> set[str]:
    """Return the modules whose values a rerun of this site needs."""
    members = (*found.region, *found.selections)
    return {node.meta["modules"][-1] for node in members if node.meta.get("modules")}


class Rerun:
    """One site, cut out of a recorded run: under one rule, or with None as the model has it.

    With a `file`, its weight and selection bias are that file's.
    """

    def __init__(
        self,
        recorder: Recorder,
        found: Found,
        policy: Policy,
        rule: Rule | None,
        fused: bool,
        file: File | None = None,
    ) -> None:
        assert found.parts is not None
        self._graph, self._inputs = Graph(), dict[Node, Tensor]()
        self._router = found.site.role == "router"
        picks = choices_of(found) if self._router else []
        phase = region.WEIGHTS if self._router else region.LOGITS
        ends = [n for n, p in found.region.items() if p == phase and nodes.is_float(n)]
        self._count = len(picks)
        ranks = bool(picks) and call_of(picks[0][0]).name in ("topk", "sort", "argsort")
        self._chosen = (nodes.width(picks[0][1]) or 1) if ranks else 1
        results = [*(ids for _, ids in picks), *ends[-1:]]
        copies = self._copy(recorder, found, results)
        if file is not None:
            self._replace(copies[found.leaf], functools.partial(file.weight, found.site))
        if file is not None and found.bias:
            bias = nodes.operand(found.bias, found.gemm).base
            self._replace(copies[bias], functools.partial(file.bias, found.site))
        self._graph.output([copies[node] for node in results])
        self._selection = copies[picks[0][0]] if picks and not fused else None
        if rule is None:
            return
        own = Found(
            copy.deepcopy(found.site),
            copies[found.gemm],
            Gemm._make(torch.fx.map_arg(tuple(found.parts), copies.__getitem__)),
            copies.get(found.leaf, found.leaf),
            {copies[n]: p for n, p in found.region.items() if n in copies},
            bias=copies.get(found.bias) if found.bias else None,
            rule=rule,
        )
        context = Context(RecordedView(self._graph, self._inputs, None, {}), policy, found=[own])
        apply_policy.rewrite(context, own)
        if fused:
            runner.run(context, runner.FUSIONS)

    def _copy(self, recorder: Recorder, found: Found, results: list[Node]) -> dict[Node, Node]:
        last = max(results, default=found.gemm)
        inside = {found.gemm, *nodes.downstream(found.gemm, lambda node: node < last)}
        values = {**recorder.values, **recorder.inputs}
        for operand in (*found.gemm.all_input_nodes, *filter(None, [found.bias])):
            source = nodes.operand(operand, found.gemm)
            inside.update(source.path if source.base in values else ())
        needed, pending = set(), [found.gemm, *results]
        while pending:
            if (node := pending.pop()) not in needed:
                needed.add(node)
                pending += node.all_input_nodes if node in inside or node not in values else ()
        copies: dict[Node, Node] = {}
        given = {node for node in needed if node not in inside and node in values}
        for node in sorted(given):
            copies[node] = self._graph.placeholder(node.name)
            copies[node].meta["example_value"] = nodes.value_of(node)
            self._inputs[copies[node]] = values[node]
        for node in sorted(needed - given):
            copies[node] = self._graph.node_copy(node, copies.__getitem__)
        return copies

    def _replace(self, node: Node, other: Callable[[Tensor], Tensor]) -> None:
        self._inputs[node] = values = other(self._inputs[node])
        node.meta["example_value"] = nodes.retyped(nodes.value_of(node), values.dtype)

    def _evaluate(self) -> dict[Node, Any]:
        interpreter = torch.fx.Interpreter(nn.Module(), False, self._graph)
        interpreter.run(initial_env=dict(self._inputs), enable_io_processing=False)
        return interpreter.env

    @torch.no_grad()
    def run(self) -> Outcome:
        values = self._evaluate()
        results = values[self._graph.output_node()]
        if not self._router:
            return Outcome(logits=results[-1])
        if not self._count:
            return Outcome()  # its experts are given, not chosen
        picks = [ids.reshape(-1, self._chosen) for ids in results[: self._count]]
        ranked = None if self._selection is None else values[self._selection.args[0]]  # type: ignore[index]
        ranked = None if ranked is None else ranked.reshape(-1, ranked.shape[-1])
        return Outcome(None, torch.cat(picks, 1), ranked)

    @torch.no_grad()
    def milliseconds(self) -> float:
        device = "cuda" if any(value.is_cuda for value in self._inputs.values()) else "cpu"
        return timing.wall_times({"": self._evaluate}, device, 0)[""] / 1e3


UNCHANGED = "unchanged"
_WIDE = dict.fromkeys(("compute_dtype", "output_dtype", "bias_dtype"), "float64")
FLOAT64 = Policy.load({"rules": [{"role": role, **_WIDE} for role in ROLES]})
EXACT_ROLE = {role: Policy.load({"rules": [{"role": role, **_WIDE}]}) for role in ROLES}
_TIE = 2.0**-22  # of the score: closer than this, fp32 itself cannot tell two experts apart
_EXAMPLES = 40  # kept for each policy


@dataclass
class SiteTally:
    wrong: Rate = field(default_factory=Rate)
    tied: Rate = field(default_factory=Rate)
    logits: LogitErrors = field(default_factory=LogitErrors)
    milliseconds: float = 0.0


class Measurement:
    """Each site gets the input that it has in the unchanged model, so its error is its own.

    With `end_to_end`, the whole model also runs under each policy, against float64 sites and
    against the whole model in fp32. A `file` is measured beside the policies, in float64.
    """

    def __init__(
        self,
        model: nn.Module,
        policies: dict[str, Policy],
        end_to_end: bool,
        file: File | None = None,
    ) -> None:
        self.model, self.end_to_end = nn_modules.uncompiled(model), end_to_end
        self.policies, self.file = policies | ({file.name: FLOAT64} if file else {}), file
        self.tokens = self.timed_tokens = 0
        self.found: dict[str, Found] = {}  # by weight name, from the first batch
        self.weights: dict[str, Tensor | None] = {}
        self.notes: list[str] = []
        self.sites: dict[tuple[str, str], SiteTally] = defaultdict(SiteTally)
        self.margins: dict[str, Spread] = defaultdict(Spread)
        self.margins_in_steps = Spread()  # in units of bf16's spacing at the last chosen score
        self.any_layer: dict[str, Rate] = defaultdict(Rate)
        self.drift: dict[str, LogitErrors] = defaultdict(LogitErrors)
        self.whole: dict[str, LogitErrors] = defaultdict(LogitErrors)
        self.other_experts: dict[str, Rate] = defaultdict(Rate)
        self.shares: dict[str, Share] = defaultdict(Share)  # of the KL, that an exact role removes
        self.examples: dict[str, list[dict[str, str]]] = defaultdict(list)
        self._modules: set[str] = set()
        self._bindings: dict[str, Planned] = {}

    @torch.no_grad()
    def add(self, batch: Batch) -> None:
        first = not self.found
        if first:
            self._prepare(batch)
        gc.collect()  # old graphs are cycles, and their scattered nodes make the heap grow
        keeps = self._modules.__contains__
        recorder, output = recording.record(self.model, batch.inputs, FLOAT64, keeps)
        labels = None
        if batch.ids is not None:
            labels = nn.functional.pad(batch.ids[:, 1:], (0, 1), value=-1).flatten()
        wrong: dict[str, list[Tensor]] = defaultdict(list)
        rows = 0
        for found in recording.analysed(self.model, recorder, FLOAT64).found:
            if found.site.weight not in self.found:
                continue
            rule = rule_for(FLOAT64, found.site.role, found.site.module)
            want = Rerun(recorder, found, FLOAT64, rule, fused=False).run()
            tied = self._note_margins(found, want)
            for name, policy in self.policies.items():
                rule = rule_for(policy, found.site.role, found.site.module)
                file = self.file if policy is FLOAT64 else None
                rerun = Rerun(recorder, found, policy, rule, fused=not file, file=file)
                got, tally = rerun.run(), self.sites[found.site.weight, name]
                if first and self.end_to_end:
                    tally.milliseconds += rerun.milliseconds()
                if got.logits is not None and want.logits is not None:
                    changed = tally.logits.add(got.logits, want.logits, labels)
                    self._note_examples(name, batch, found, changed, got, want)
                elif got.ids is not None and want.ids is not None and tied is not None:
                    differs = (got.ids.sort().values != want.ids.sort().values).any(-1)
                    changed = differs & ~tied
                    tally.wrong.add(changed)
                    tally.tied.add(differs & tied)
                    wrong[name].append(changed)
                    self._note_examples(name, batch, found, changed, got, want)
                else:
                    continue
                rows = max(rows, len(changed))
        for name, flags in wrong.items():
            for length in {len(f) for f in flags}:  # an encoder and a decoder differ in length
                self.any_layer[name].add(torch.stack([f for f in flags if len(f) == length]).any(0))
        self.tokens += rows if batch.ids is None else batch.ids.numel()
        del recorder
        if self.end_to_end:
            self.timed_tokens = self.timed_tokens or self.tokens
            self._add_drift(batch, output, labels)

    def _prepare(self, batch: Batch) -> None:
        recorder, _ = recording.record(self.model, batch.inputs, FLOAT64)
        for name, policy in {**self.policies, **EXACT_ROLE, "float64": FLOAT64}.items():
            context = recording.analysed(self.model, recorder, policy)
            self._bindings[name] = (
                placement.plan(self.model, [(recorder, context)]) if self.end_to_end else []
            )
        for found in context.found:
            if found.obstacle:
                self.notes.append(f"{found.site.weight} was not measured: {found.obstacle}")
            else:
                self.found[found.site.weight] = found
                self.weights[found.site.weight] = context.stored(found.leaf)
                self._modules |= modules_of(found)
        if not self.found:
            raise InputError("; ".join(self.notes) or "the model has no router or head to measure")

    def _note_margins(self, found: Found, want: Outcome) -> Tensor | None:
        """Tally the gap between the last chosen expert and the next; return where it is a tie."""
        if want.ids is None or want.ranked is None:
            return None
        refuse_nan(want.ranked, f"scores at {found.site.module}")
        chosen = want.ids.shape[1]
        if chosen >= want.ranked.shape[1]:
            return torch.zeros_like(want.ids[:, 0], dtype=torch.bool)
        last, following = want.ranked.double().topk(chosen + 1).values[:, -2:].unbind(1)
        margin = last - following
        self.margins[found.site.weight].add(margin)
        self.margins_in_steps.add(margin / (last.abs().clamp(min=1e-37).log2().floor() - 7).exp2())
        return margin <= _TIE * last.abs()

    def _note_examples(
        self, name: str, batch: Batch, found: Found, changed: Tensor, got: Outcome, want: Outcome
    ) -> None:
        if batch.ids is None or batch.decode is None or len(changed) != batch.ids.numel():
            return
        kind = found.site.role
        room = _EXAMPLES // 2 - sum(example["role"] == kind for example in self.examples[name])
        for row in changed.nonzero()[: min(room, 2 if kind == "router" else room), 0].tolist():
            sequence, at = divmod(row, batch.ids.shape[1])
            ids = batch.ids[sequence].tolist()
            if got.logits is not None and want.logits is not None:
                tops = (int(t.flatten(0, -2)[row].argmax()) for t in (want.logits, got.logits))
                right, taken = (batch.decode([top]) for top in tops)
            else:
                sets = [set(o.ids[row].tolist()) for o in (want, got) if o.ids is not None]
                right, taken = (
                    f"expert {', '.join(map(str, a - b))}" for a, b in (sets, sets[::-1])
                )
            context = batch.decode(ids[max(0, at - 12) : at])
            where = {"role": kind, "site": found.site.module, "context": context}
            self.examples[name].append(
                {**where, "token": batch.decode(ids[at : at + 1]), "float64": right, "got": taken}
            )

    def _add_drift(self, batch: Batch, unchanged: object, labels: Tensor | None) -> None:
        widths = {f.site.shape[0] for f in self.found.values() if f.site.role == "lm_head"}

        def run(name: str, wide: bool = False) -> whole_model.Run:
            return whole_model.run(self.model, batch.inputs, self._bindings[name], widths, wide)

        if whole_model.logits_in(unchanged, widths) is None:
            return
        want = run("float64").logits
        self.drift["float64"].add(want, want, labels)
        try:
            wide = run(UNCHANGED, wide=True)
        except (RuntimeError, TypeError) as error:  # the model's own kernels may take halves alone
            wide, note = None, f"The whole model does not run in fp32: {first_line(error)}"
            self.notes += [note] * (note not in self.notes)
        roles = [role for role in ROLES if any(f.site.role == role for f in self.found.values())]
        kl = {}
        for name in (*self.policies, *roles * (wide is not None)):
            got = run(name)
            if name in self.policies:
                self.drift[name].add(got.logits, want, labels)
            if wide is not None:
                self.whole[name].add(got.logits, wide.logits, labels)
                kl[name] = self.whole[name].last_kl
            if wide is not None and wide.ids is not None and got.ids is not None:
                self.other_experts[name].add(whole_model.other_experts(got.ids, wide.ids).any(-1))
        for role in roles * (wide is not None):
            self.shares[role].add(kl[UNCHANGED] - kl[role], kl[UNCHANGED])
