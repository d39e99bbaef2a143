"""Give each site its rule, or the reason why it can have none.

Nothing in the graph changes here.
"""

from fxprecision.errors import PolicyError
from fxprecision.passes.context import Context, Found
from fxprecision.passes.findings import is_ruled
from fxprecision.passes.graph.view import names_any, tensor_at
from fxprecision.policy.model import rule_for
from fxprecision.semantics import selection_bias
from fxprecision.semantics.names import module_path


def match_rules(context: Context) -> None:
    for found in context.found:
        site, key = found.site, id(context.stored(found.leaf))
        if key in context.bound:
            found.rule = context.bound[key][1]
        else:
            found.rule = rule_for(context.policy, site.role, site.module)
            if doubt := _doubt(context, found):
                if context.strict:
                    raise PolicyError(f"{site.source or site.weight}: {doubt}")
                site.rule = "undecided"
                site.skip(doubt)
                found.rule = None
        if found.rule is None:
            continue
        site.rule = f"rule {context.policy.rules.index(found.rule) + 1} ({found.rule.where})"
        if found.obstacle and not found.lowered:
            site.skip(found.obstacle)
            context.warnings.append(f"{site.weight} is not under the policy: {found.obstacle}")
            continue
        site.status, site.reason = "applied", None
        bias = context.stored(found.bias_leaf)
        if bias is not None and site.selection_bias:
            if warning := selection_bias.warning(site.selection_bias, bias, found.rule):
                site.notes.append("its selection bias has already been rounded")
                context.warnings.append(warning)
    context.suspects = [each for each in context.suspects if is_ruled(context.policy, each)]
    roles, roots = {found.site.role for found in context.found}, context.view.roots
    for rule in context.policy.rules:
        in_sight = rule.role in roles and not context.bound and not context.view.whole
        if in_sight and rule.targets and not any(names_any(r, rule.targets) for r in roots):
            context.warnings.append(
                f"{rule.where}: targets {list(rule.targets)} match no module of the compiled code; "
                "if it is part of a larger model, bind the policy with fxprecision.apply"
            )


def _doubt(context: Context, found: Found) -> str | None:
    """Dynamo reuses a graph for every module of the same form, whatever its path.

    So a rule that names layers holds only if it treats alike all that this graph may serve.
    """
    view, site = context.view, found.site
    names_layers = any(r.targets or r.ignore for r in context.policy.rules if r.role == site.role)
    if view.whole or not names_layers:
        return None
    advice = "bind the policy to the model with fxprecision.apply(model, policy=...)"
    owners = view.owners(found.leaf)
    if not owners:
        return f"the policy names layers, but this {site.role} is in no module in sight; {advice}"
    present = {id(tensor) for tensor in view.tensors.values()}
    kind = type(owners[0].module)
    for other in view.lookalikes(found.leaf):
        path = module_path(other.name)
        last_words = {p.rpartition(".")[2].rstrip("0123456789") for p in (path, site.module)}
        alike = type(other.module) is kind and (len(last_words) == 1 or len(view.tensors) < 5)
        if alike and id(tensor_at(other)) not in present:
            if rule_for(context.policy, site.role, path) != found.rule:
                return (
                    f"the policy treats {site.module} and {path} differently, but one compiled "
                    f"graph may serve both; {advice}"
                )
    return None
