"""`watch` and `verify`: judging, from what really ran, whether the policy held."""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor, nn

from fxprecision import events
from fxprecision._torch import nn_modules
from fxprecision.binding.runtime.body_parts import BodyState
from fxprecision.coverage.observer import Observer, Use
from fxprecision.errors import CoverageError, warn
from fxprecision.ir import dtypes
from fxprecision.ir.spec import decode
from fxprecision.passes import findings
from fxprecision.passes.context import Context
from fxprecision.passes.graph.view import owners_in
from fxprecision.policy import model as policies
from fxprecision.policy.model import ROLES, Policy, PolicySource, resolve, rule_for
from fxprecision.report.bound import bindings_in, policy_of, sites_in, states_in, weights_in
from fxprecision.report.sites import NO_RULE, Body, Finding, Site, Suspect, merged
from fxprecision.report.tables import Report
from fxprecision.semantics import annotation, contracts, names
from fxprecision.semantics.names import module_path, plain_path
from fxprecision.tracing import recording, rounded

_UNBOUND = "fxprecision.apply(model) covers eager code, other backends and graph breaks"
_BOUND = (
    "the binding covers each module's forward; call the module instead, or multiply with "
    "fxprecision.linear (for a trainer, use fxprecision.apply(trainer))"
)


class _Finding(NamedTuple):
    """One way in which the policy did not hold. It is about a site's `weight`, or about none."""

    weight: str | None
    problem: str

    def __str__(self) -> str:
        return f"{self.weight} {self.problem}" if self.weight else self.problem


class Watch:
    """What `watch` returns. After the block, `report` has each site and the kernel that ran it."""

    report: Report

    def __init__(self, model: nn.Module, policy: "PolicySource | None") -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")
        self._model = nn_modules.uncompiled(model)
        self._policy = None if policy is None else resolve(policy)
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> "Watch":
        self.start()
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self.stop()
        if kind is None:
            self.judge(None)

    def start(self) -> None:
        hidden = {name: site.shape[1] for name, site in self._known().items()}
        self._observer = self._stack.enter_context(Observer(self._model, hidden))
        self._stack.enter_context(events.graphed_sites.heard_by(self._note_graph))
        self._stack.enter_context(events.contract_calls.heard_by(self._observer.called.add))
        self._heard = self._stack.enter_context(events.body_findings.collected())

    def stop(self) -> None:
        self._stack.close()

    def _note_graph(self, site: tuple[Tensor, str]) -> None:
        self._observer.note_ours(site[0], decode(site[1]), [])

    def policy(self) -> Policy:
        """Return the policy to check: the one that was named, or is bound, or was compiled with."""
        compiled = [e.policy for _, e in states_in(self._model) if e.policy is not None]
        ran = {spec.policy for _, _, spec, _ in self._observer.ours}
        compiled.sort(key=lambda policy: policy.fingerprint not in ran)
        return self._policy or policy_of(self._model) or (compiled or [resolve(None)])[0]

    def _known(self) -> dict[str, Site]:
        """The sites that compiling or binding has found, under their names in this model."""
        sites = {
            names.without_wrappers(prefix + name): site
            for prefix, entry in states_in(self._model)
            for name, site in entry.sites.items()
        }
        bound = weights_in(self._model)
        for key, owners in owners_in(self._model).items():
            if key in bound and (site := bound[key].site) is not None:
                sites[owners[0].name] = site
        return {
            name: dataclasses.replace(site, weight=name, module=names.module_path(name))
            for name, site in sites.items()
        }

    def judge(self, survey: Context | None) -> None:
        """Set `report`, and raise for any finding. A `survey` tells what a run should have met."""
        policy, seen = self.policy(), self._observer
        sites = self._known() | {f.site.weight: f.site for f in (survey.found if survey else ())}
        ran, kernels, lines = Counter[object](), dict[str, list[str]](), list[_Finding]()
        for name, shape, spec, served in seen.ours:
            if spec.role in ROLES and spec.policy == policy.fingerprint:
                ran[name or (spec.role, shape[1])] += 1
            elif spec.role in ROLES and name:
                problem = f"ran under the policy {spec.policy}, not under {policy.fingerprint}"
                lines.append(_Finding(name, problem))
            if name and spec.role in ROLES:
                sites.setdefault(name, _plain_site(spec.role, name, shape, "one of our ops ran it"))
                kernels.setdefault(name, []).extend(served)
        suspects = {suspect.weight: suspect for suspect in (survey.suspects if survey else ())}
        dismissed = set(survey.dismissed if survey else ())
        for prefix, entry in states_in(self._model):
            dismissed |= {prefix + name for name in entry.dismissed}
        for name, use in seen.uses.items():
            if use.marked == annotation.NEVER or (name in dismissed and name not in sites):
                continue
            if name not in sites and (role := self._role_of(name, use)):
                if survey is None and policy_of(self._model) is None and not ran:
                    sites[name] = _plain_site(role, name, use.shape, "it ran as one")
                else:
                    why = f"it ran in {dtypes.name(use.dtype)}, and is no site"
                    suspects.setdefault(name, Suspect(role, name, why, use.line))
            if name in sites and self._covers(policy, sites[name]):
                where = f" ({dtypes.name(use.dtype)} at {use.line})"
                lines.append(self._outside(sites[name], where))
        others = [str(s) for s in suspects.values() if findings.is_ruled(policy, s)]
        if survey is not None:
            lines += self._not_run(survey, ran, lines)
            others += findings.unmatched_rules(policy, list(sites.values()))
            others += findings.unmatched_body_rules(policy, [self._model])
            others += findings.rounded_biases(survey)
            others += [each.warning() for each in rounded.in_model(self._model, [survey])]
            others += map(str, findings.out_of_sight(self._model, survey))
        met = seen.called.union(*(entry.met for _, entry in states_in(self._model)))
        for _, binding in bindings_in(self._model):
            met.update(binding.met)
        others += contracts.unmet(policy, met, "it has not run under the policy").values()
        ruled = {name for name, site in sites.items() if self._covers(policy, site)}
        body = body_as_run(self._model, policy, seen, self._heard, ruled)
        lines += [_Finding(None, str(each)) for each in (*others, *(body.findings if body else ()))]
        reported = [self._as_run(policy, sites[name], kernels.get(name), lines) for name in sites]
        self.report = Report(policy, reported, list(survey.notes) if survey else [], body)
        if lines:
            raise CoverageError(dict.fromkeys(map(str, lines)))
        if not sites and not (body and body.calls):
            warn("no router or head ran", 3)

    def _covers(self, policy: Policy, site: Site) -> bool:
        """Whether the policy has a rule for this site.

        A bound site keeps the rule that it got, although a wrapper may since have changed its path.
        """
        for own in sites_in(self._model):
            if own.policy == policy and site.weight.endswith(own.name):
                return own.rule is not None
        return rule_for(policy, site.role, site.module) is not None

    def _role_of(self, name: str, use: Use) -> str | None:
        """Return the role that a matmul seems to have, from what became of its result."""
        path, (outputs, hidden) = names.module_path(name), use.shape
        if use.marked in ROLES or outputs < 2 or "lora" in path.lower():
            return use.marked
        tables = [(*m.weight.shape,) for m in self._model.modules() if isinstance(m, nn.Embedding)]
        vocabulary = max(tables, default=(0,))
        if "matmul" not in use.reached:
            if use.shape == vocabulary or names.like_a_head(path, outputs, vocabulary[0]):
                return "lm_head"
        picked = use.reached & {"topk", "sort", "argsort"} and "matmul" not in use.reached
        if names.like_a_router(path) and outputs <= hidden:
            return "router" if use.reached - {"matmul", "spread"} else None
        return (
            "router" if picked and outputs < hidden and not names.like_a_classifier(path) else None
        )

    def _outside(self, site: Site, where: str) -> _Finding:
        bound = any(site.weight.endswith(each.name) for each in sites_in(self._model))
        if site.status == "skipped" and site.reason not in (None, NO_RULE):
            return _Finding(site.weight, f"is skipped{where}: {site.reason}")
        remedy = _BOUND if bound else _UNBOUND
        return _Finding(site.weight, f"did not run under the policy{where}; {remedy}")

    def _not_run(
        self, survey: Context, ran: Counter[object], told: list[_Finding]
    ) -> list[_Finding]:
        """Return a finding for each expected call of a site that our ops did not serve.

        A compiler may hide a matmul in code of its own, so it is not enough to have seen no other.
        """
        bound, lines = {site.name for site in sites_in(self._model)}, []
        for found in survey.found:
            site, stored = found.site, survey.stored(found.leaf)
            key = next((k for k in (site.weight, (site.role, site.shape[1])) if ran[k] > 0), None)
            ran[key] -= 1
            # Another backend's CUDA graph hides our ops, but it was captured through the binding.
            hidden = site.weight in bound and stored is not None and stored.is_cuda
            if found.rule and not key and not (hidden and not found.obstacle):
                if all(finding.weight != site.weight for finding in told):
                    lines.append(self._outside(site, f" ({site.source})" if site.source else ""))
        return lines

    def _as_run(
        self, policy: Policy, site: Site, kernels: list[str] | None, lines: list[_Finding]
    ) -> Site:
        site = dataclasses.replace(site, kernel="; ".join(dict.fromkeys(kernels or ())) or None)
        if finding := next((line for line in lines if line.weight == site.weight), None):
            site.skip(finding.problem)
        elif kernels is not None:
            site.status, site.reason = "applied", None
            specs = [spec for name, _, spec, _ in self._observer.ours if name == site.weight]
            if site.op == "route" and not any(spec.routing for spec in specs):
                site.op, site.fused = "linear", []  # a binding alone fuses no routing
        return site


def _plain_site(role: str, name: str, shape: tuple[int, int], evidence: str) -> Site:
    return Site(role, name, names.module_path(name), [evidence], shape, {})


def body_as_run(
    model: nn.Module,
    policy: Policy,
    seen: Observer,
    heard: list[tuple[BodyState, Finding]],
    sites: set[str],
) -> Body | None:
    """Return the body's report, or None if the policy has no rule for it.

    Args:
        model: The watched module.
        policy: The policy to check.
        seen: Has each weight's matmuls, and so shows those that the override never saw.
        heard: What the override has refused meanwhile, in any model.
        sites: The weights that rules for sites cover, and that are judged as sites.
    """
    if not policies.body_rules(policy):
        return None
    bound = {module: b.body for module, b in bindings_in(model) if b.body and b.policy == policy}
    records = {id(part.record): part.record for part in bound.values()}
    findings = [finding for record, finding in heard if id(record) in records]
    findings += [finding for record in records.values() for finding in record.lasting.values()]
    for _, entry in states_in(model):
        findings += entry.body_findings if entry.policy == policy and not bound else []
    # A module keeps the rule that it got, although a wrapper may since have changed its path.
    named = ((plain_path(path), module) for path, module in model.named_modules())
    kernels = {path: bound[module].kernel for path, module in named if module in bound}
    for name, use in seen.uses.items():
        path = module_path(name)
        covered = kernels.get(name.rpartition(".")[0], policies.kernel_at(policy, path))
        if use.on_torchs_kernel and covered and name not in sites:
            why = f"it ran on torch's own kernel ({use.on_torchs_kernel}), outside the policy"
            remedy = "call the module instead" if bound else "fxprecision.apply covers it"
            findings.append(Finding(path, "its matmul", f"{why}; {remedy}"))
    tried = bool(records) and all(record.tried for record in records.values())
    return Body(", ".join(sorted(seen.body_kernels)), seen.body_calls, merged(findings), tried)


def watch(model: nn.Module, *, policy: "PolicySource | None" = None) -> Watch:
    """Check that the policy holds for all work in a `with` block: training, generation or both.

    It judges the matmuls that really run, inside the model or not, and changes no value.

    Args:
        model: The module whose routers and heads to watch.
        policy: A preset's name, a YAML or JSON file, a dict or a `Policy`. The default is the
            one that the model is bound to or was compiled with.

    Returns:
        A context manager. After the block, its `report` has each site and the kernel that ran it.

    Raises:
        CoverageError: On leaving the block, if a site's weight was multiplied outside the policy,
            if a matmul looks like a router or head but is no site, or if a contract never met its
            op. Under a rule for the body, also for any work there that is not invariant.

    Example:
        >>> model = torch.nn.Sequential()
        >>> model.add_module("lm_head", torch.nn.Linear(64, 500, dtype=torch.bfloat16))
        >>> x = torch.randn(2, 64).bfloat16()
        >>> with fxprecision.apply(model, (x,)), fxprecision.watch(model) as watched:
        ...     logits = model(x)
        >>> watched.report.sites[0].status
        'applied'
    """
    return Watch(model, policy)


def verify(
    model: nn.Module,
    args: object = (),
    kwargs: Mapping[str, object] | None = None,
    *,
    policy: "PolicySource | None" = None,
) -> Report:
    """Run the model once under `watch`, and also check the policy's `targets` and the biases.

    Call this in the grad mode and with the shapes of real use: each can select another compiled
    graph, or none.

    Args:
        model: The module as you call it, compiled or not.
        args: Positional example inputs, as a tuple. A Hugging Face text model needs none.
        kwargs: Keyword example inputs.
        policy: A preset's name, a YAML or JSON file, a dict or a `Policy`. The default is the
            one that the model is bound to or was compiled with.

    Returns:
        A report of each site and the kernel that ran it.

    Raises:
        CoverageError: As `watch` does, and if a rule's `targets` match no site or a selection bias
            or a router has been rounded. Its `findings` has a line for each cause.

    Example:
        >>> model = torch.nn.Sequential()
        >>> model.add_module("lm_head", torch.nn.Linear(64, 500, dtype=torch.bfloat16))
        >>> x = torch.randn(2, 64).bfloat16()
        >>> with fxprecision.apply(model, (x,)):
        ...     len(fxprecision.verify(model, (x,)).sites)
        1
    """
    watched, inputs = Watch(model, policy), recording.example_inputs(model, args, kwargs)
    inner = nn_modules.uncompiled(model)
    with recording.rehearsal(inner, inputs) as (own_args, own_kwargs):
        watched.start()
        try:
            model(*own_args, **own_kwargs)
        finally:
            watched.stop()
    watched.judge(recording.survey(inner, inputs, watched.policy()))
    return watched.report
