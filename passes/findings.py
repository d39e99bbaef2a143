"""What can be wrong between a policy and a model, whatever ran."""

from collections.abc import Iterator

from torch import Tensor, nn
from torch.fx import Node

from fxprecision.errors import suggest
from fxprecision.passes.context import Context
from fxprecision.passes.graph.nodes import call_of
from fxprecision.passes.graph.view import names_any, owners_in, tensor_at
from fxprecision.policy.model import ROLES, Contract, Policy, any_match, body_rules, rule_for
from fxprecision.report.sites import Site, Suspect
from fxprecision.semantics import calls, contracts, names, selection_bias


def unmatched_rules(policy: Policy, sites: list[Site]) -> list[str]:
    """Name each rule for sites whose `targets` match none."""
    findings = []
    for rule in (rule for rule in policy.rules if rule.role in ROLES):
        paths = [site.module for site in sites if site.role == rule.role]
        if rule.targets and not any(any_match(rule.targets, path) for path in paths):
            hint = suggest(rule.targets[0], paths) if paths else f"the model has no {rule.role}"
            findings.append(
                f"{rule.where}: targets {list(rule.targets)} match no {rule.role}; {hint}"
            )
    return findings


def unmatched_body_rules(policy: Policy, roots: list[nn.Module]) -> list[str]:
    """Name each rule for the body whose `targets` match no module."""
    findings = []
    for rule in body_rules(policy):
        if rule.targets and not any(names_any(root, rule.targets) for root in roots):
            paths = [path for root in roots[:1] for path, _ in root.named_modules()]
            hint = suggest(rule.targets[0], paths) if paths else "none is in sight"
            findings.append(f"{rule.where}: targets {list(rule.targets)} match no module; {hint}")
    return findings


def is_ruled(policy: Policy, suspect: Suspect) -> bool:
    return rule_for(policy, suspect.role, names.module_path(suspect.weight)) is not None


def rounded_biases(context: Context) -> list[str]:
    warnings = [
        selection_bias.warning(found.site.selection_bias or "", bias, found.rule)
        for found in context.found
        if found.rule and (bias := context.stored(found.bias_leaf)) is not None
    ]
    return [warning for warning in warnings if warning]


def named_like_sites(model: nn.Module, policy: Policy) -> Iterator[tuple[str, str, Tensor]]:
    """Yield the role, name and tensor of each matrix that a rule would cover if it were a site."""
    for owners in owners_in(model).values():
        name, tensor = owners[0].name, tensor_at(owners[0])
        path = names.module_path(name)
        if tensor.dim() != 2 or not tensor.is_floating_point() or len(tensor) < 2:
            continue
        head = not names.is_vague(path) and names.like_a_head(path, len(tensor), 0)
        router = names.like_a_router(path) and tensor.shape[0] < tensor.shape[1]
        role = "lm_head" if head else "router" if router else None
        if role and name.endswith(".weight") and rule_for(policy, role, path):
            yield role, name, tensor


def _is_read(node: Node) -> bool:
    """Whether a call computes with this tensor, beyond moving it or asking its form."""
    moves = calls.CASTS | calls.VIEWS | calls.QUERIES | {"set", "data"}
    return any(call_of(user).name not in moves or _is_read(user) for user in node.users)


def unreached(model: nn.Module, runs: list[Context]) -> list[Suspect]:
    """Return the weights that look like sites, but that none of the recorded runs has read."""
    read = {run.view.name(node) for run in runs for node in run.view.tensors if _is_read(node)}
    why = (
        "no torch op read it in the example run. Either inputs that reach it are needed, or its "
        "GEMM is no torch op, as with Transformer Engine, and cannot be put under a policy"
    )
    candidates = named_like_sites(model, runs[0].policy)
    read |= {names.without_copy(name) for name in read}
    return [Suspect(role, n, why) for role, n, _ in candidates if names.without_copy(n) not in read]


def out_of_sight(model: nn.Module, run: Context) -> list[Suspect]:
    """Return those of them whose own module did run, so that something else multiplied them."""
    ran = {path for node in run.graphs[0].nodes for path in node.meta.get("modules", ())}
    return [each for each in unreached(model, [run]) if names.module_path(each.weight) in ran]


def contracts_met(runs: list[Context]) -> set[str]:
    """Return the names of the calls in these graphs that a contract is about."""
    named = {contracts.call_name(each) for run in runs for each in run.policy.contracts}
    graphs = [graph for run in runs for graph in run.graphs] if named else []
    return named & {call_of(node).name for graph in graphs for node in graph.nodes}


def unmet_contracts(runs: list[Context]) -> dict[Contract, str]:
    return contracts.unmet(runs[0].policy, contracts_met(runs), "the example run did not call it")
