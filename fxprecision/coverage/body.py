"""Judging the body, from what ran while it was watched."""

from torch import nn

from fxprecision.binding.runtime.body_parts import BodyState
from fxprecision.body.rules import kernel_at
from fxprecision.coverage.observer import Observer
from fxprecision.policy.model import Policy, body_rules
from fxprecision.report import compile_state
from fxprecision.report.body import Body, Finding, merged
from fxprecision.report.bound import bindings_in
from fxprecision.semantics.names import module_path, without_wrappers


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
    if not body_rules(policy):
        return None
    bound = {module: b.body for module, b in bindings_in(model) if b.body and b.policy == policy}
    records = {id(part.record): part.record for part in bound.values()}
    findings = [finding for record, finding in heard if id(record) in records]
    findings += [finding for record in records.values() for finding in record.lasting.values()]
    for _, entry in compile_state.entries_in(model):
        findings += entry.body_findings if entry.policy == policy and not bound else []
    # A module keeps the rule that it got, although a wrapper may since have changed its path.
    named = ((without_wrappers(f"{path}.")[:-1], module) for path, module in model.named_modules())
    kernels = {path: bound[module].kernel for path, module in named if module in bound}
    for name, use in seen.uses.items():
        path = module_path(name)
        covered = kernels.get(name.rpartition(".")[0], kernel_at(policy, path))
        if use.on_torchs_kernel and covered and name not in sites:
            why = f"it ran on torch's own kernel ({use.on_torchs_kernel}), outside the policy"
            remedy = "call the module instead" if bound else "fxprecision.apply covers it"
            findings.append(Finding(path, "its matmul", f"{why}; {remedy}"))
    tried = bool(records) and all(record.tried for record in records.values())
    return Body(", ".join(sorted(seen.body_kernels)), seen.body_calls, merged(findings), tried)
