"""Deciding, from one recorded run, which modules' forwards a policy must wrap."""

import itertools
import os
from collections import Counter

from torch import nn
from torch.fx import Node

from fxprecision import calls, contracts, dtypes, region
from fxprecision.binding.scope import Binding, BoundSite, recipe_key
from fxprecision.passes import nodes
from fxprecision.passes.context import Context, Found

Stack = tuple[str, ...]  # the paths of the forwards that a call runs in, outermost first

_WORTH_PAUSING = 12  # calls in a child; fewer cost less under the mode than another wrapper does


def plan(model: nn.Module, context: Context) -> list[Binding]:
    """Return the bindings for the sites and contract calls in `context`, none of them in place."""
    modules = dict(model.named_modules())
    bindings: dict[str, Binding] = {}

    def binding(path: str) -> Binding:
        if path not in bindings:
            bindings[path] = Binding(modules[path], context.policy)
        return bindings[path]

    everything = [node for node in context.graphs[0].nodes if node.meta.get("modules")]
    terms = contracts.terms_of(context.policy)
    contracted = [node for node in everything if nodes.call_of(node).name in terms]
    spans = [_span(found, contracted) for found in context.found]
    owners = [_common(span) for span in spans]
    inner = [{s[:i] for s in span for i in range(len(o), len(s) + 1)} for span, o in zip(spans, owners, strict=True)]
    for i, j in itertools.permutations(range(len(spans)), 2):  # regions that nest share one scope
        if owners[j] in inner[i] and len(owners[i]) < len(owners[j]):
            inner[j] |= {owners[j][:n] for n in range(len(owners[i]), len(owners[j]))}

    sites: dict[str, BoundSite] = {}
    for found, stacks in zip(context.found, inner, strict=True):
        site = sites.setdefault(found.site.weight, _bound_site(context, found))
        for stack in stacks:
            # Every forward down to the GEMM is wrapped, since each can be called on its own.
            if _stack(found.gemm)[: len(stack)] == stack and site not in binding(stack[-1]).sites:
                binding(stack[-1]).sites.append(site)
    covered = set().union(*inner)
    for node in contracted:
        if _stack(node) not in covered:
            covered.add(_stack(node))
            binding(_stack(node)[-1])
    for each in bindings.values():
        each.terms = terms

    in_regions = {stack[-1] for stack in covered}
    sizes = Counter(_stack(n)[:i] for n in everything for i in range(2, len(_stack(n)) + 1))
    for stack, size in sizes.items():
        holds_a_site = any(other[: len(stack)] == stack for other in owners) if stack[:-1] in covered else False
        own_scope = stack in owners and not any(stack in s and stack[:-1] in s for s in inner)
        outside = stack[-1] not in in_regions or own_scope
        if stack[:-1] in covered and outside and (size >= _WORTH_PAUSING or holds_a_site):
            binding(stack[-1]).pauses = True
    return list(bindings.values())


def _stack(node: Node) -> Stack:
    return node.meta.get("modules") or ("",)


def _common(stacks: list[Stack]) -> Stack:
    return tuple(os.path.commonprefix(stacks))  # type: ignore[arg-type]


def _span(found: Found, contracted: list[Node]) -> list[Stack]:
    """Return where the site's calls ran, from those that prepare its weight and bias on."""
    members = [found.gemm]
    if found.site.status == "applied" and found.parts is not None:
        members += [*found.region, *(n for n in contracted if set(n.all_input_nodes) & set(found.region))]
        pending = [n for n in (found.parts.weight, found.bias) if n is not None]
        while pending:
            node = pending.pop()
            if node.op != "placeholder" and node not in members:
                members.append(node)
                is_cast = nodes.call_of(node).name in calls.CASTS
                pending += node.all_input_nodes[: 1 if is_cast else None]
    return [_stack(node) for node in members]


def _bound_site(context: Context, found: Found) -> BoundSite:
    def home(leaf: Node | None) -> tuple[nn.Module, str] | None:
        homes = context.names.homes(leaf) if leaf else []
        return (homes[0].module, homes[0].name.rpartition(".")[2]) if homes else None

    weight_home = home(found.leaf)
    assert weight_home is not None
    site = BoundSite(found.site.weight, context.policy, found.rule, weight_home)
    if found.site.status != "applied" or found.rule is None or found.parts is None:
        return site
    site.unpacks = any(nodes.call_of(node).name == "unbind" for node in found.region)
    site.bias_home = home(found.bias_leaf)
    site.recipes = {
        recipe_key(*pair): region.make_recipe(found.rule, context.policy.fingerprint, *pair)
        for pair in itertools.product(dtypes.FLOATS, repeat=2)
    }
    weight = nodes.operand(found.parts.weight, found.gemm)
    site.widens_weight = nodes.tensor_of(found.parts.weight).dtype != weight.holder()
    weights = [n for n, p in found.region.items() if p == region.WEIGHTS and nodes.is_float(n)]
    last = [n for n in weights if any(user not in found.region for user in nodes.readers(n))]
    result = nodes.tensor_of(found.gemm).dtype
    site.weights_follow_logits = bool(last) and nodes.tensor_of(last[-1]).dtype == result
    return site
