"""Deciding, from one recorded run, which modules' forwards a policy must wrap."""

import itertools
from collections import Counter

from torch import nn
from torch.fx import Node

from fxprecision.binding.scope import BoundSite, recipe_key
from fxprecision.binding.wrapper import Binding
from fxprecision.ir import dtypes
from fxprecision.passes.context import Context, Found
from fxprecision.passes.graph import nodes
from fxprecision.semantics import calls, contracts, region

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
    scopes = _scopes([_span(found, contracted) for found in context.found])
    sites: dict[str, BoundSite] = {}
    for found, stacks in zip(context.found, scopes, strict=True):
        site = sites.setdefault(found.site.weight, _bound_site(context, found))
        # Every forward down to the GEMM is wrapped, since each can be called on its own.
        for stack in stacks.intersection(_prefixes(_stack(found.gemm))):
            if site not in binding(stack[-1]).sites:
                binding(stack[-1]).sites.append(site)
    for stack in {_stack(node) for node in contracted}.difference(*scopes):
        scopes.append({stack})
        binding(stack[-1])
    for each in bindings.values():
        each.terms = terms
    edges = [(n, user) for found in context.found for n in found.region for user in n.users]
    receivers = {path for n, user in edges for path in _stack(user) if path not in _stack(n)}
    for path in _paused(scopes, everything):
        binding(path).pauses, binding(path).receives = True, path in receivers
    return list(bindings.values())


def _stack(node: Node) -> Stack:
    return node.meta.get("modules") or ("",)


def _prefixes(stack: Stack) -> set[Stack]:
    return {stack[:length] for length in range(1, len(stack) + 1)}


def _scopes(spans: list[list[Stack]]) -> list[set[Stack]]:
    """Return, for each site, the forwards from the innermost that holds all of it downwards."""
    owners, scopes = [], []
    for span in spans:
        above = [_prefixes(stack) for stack in span]
        owners.append(max(set.intersection(*above), key=len, default=("",)))
        scopes.append({stack for stack in set.union(*above) if len(stack) >= len(owners[-1])})
    for outer, inner in itertools.permutations(range(len(spans)), 2):
        if owners[inner] in scopes[outer]:  # regions that nest share the outer one's mode
            scopes[inner] |= _prefixes(owners[inner]) & scopes[outer]
    return scopes


def _paused(scopes: list[set[Stack]], everything: list[Node]) -> set[str]:
    """Return the modules that are called from a scope but are no part of it."""
    covered = set().union(*scopes)
    continuing = {stack[-1] for scope in scopes for stack in scope if stack[:-1] in scope}
    above_a_scope = set().union(*map(_prefixes, covered))
    sizes = Counter(stack for node in everything for stack in _prefixes(_stack(node)))
    return {
        stack[-1]
        for stack, size in sizes.items()
        if stack[:-1] in covered and (size >= _WORTH_PAUSING or stack in above_a_scope)
    } - continuing


def _span(found: Found, contracted: list[Node]) -> list[Stack]:
    """Return where the site's calls ran, from those that prepare its weight and bias on."""
    members = [found.gemm]
    if found.site.status == "applied" and found.parts is not None:
        members += [
            *found.region,
            *(n for n in contracted if set(n.all_input_nodes) & set(found.region)),
        ]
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
