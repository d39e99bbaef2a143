"""Deciding, from recorded runs, which modules' forwards a policy must wrap."""

import itertools
import weakref
from collections import Counter, defaultdict

from torch import nn
from torch.fx import Node

from fxprecision.binding.plan import body_plan, copies, site_metadata, token_rows
from fxprecision.binding.runtime import bytecode_analysis
from fxprecision.binding.runtime.forwards import Classes
from fxprecision.binding.runtime.sites import BoundSite, Choice, Path, TokenInput
from fxprecision.binding.runtime.wrapper import Binding, Planned
from fxprecision.ir import dtypes
from fxprecision.passes.context import Context, Found
from fxprecision.passes.graph import nodes
from fxprecision.semantics import calls, contracts, names, region
from fxprecision.tracing.recording import Recorder

Stack = tuple[str, ...]  # the paths of the forwards that a call runs in, outermost first

# A model that is bound again keeps its subclasses, so that compiled code still fits it.
_classes: weakref.WeakKeyDictionary[nn.Module, Classes] = weakref.WeakKeyDictionary()
_WORTH_PAUSING = 12  # calls in a child; fewer cost less under the mode than another wrapper does


def plan(model: nn.Module, runs: list[tuple[Recorder, Context]]) -> Planned:
    """Return the bindings for the sites and contract calls of some runs, none of them in place."""
    policy, modules = runs[0][1].policy, dict(model.named_modules())
    classes = _classes.setdefault(model, Classes())
    bindings: defaultdict[str, Binding] = defaultdict(lambda: Binding(policy, classes))
    everything = [n for _, run in runs for n in run.graphs[0].nodes if n.meta.get("modules")]
    op_contracts = contracts.by_op(policy)
    contracted = [node for node in everything if nodes.call_of(node).name in op_contracts]
    found = [(recorder, run, each) for recorder, run in runs for each in run.found]
    spans = [_span(each, contracted) for *_, each in found]
    sites: dict[str, BoundSite] = {}
    first_runs: dict[str, Recorder] = {}  # that each site was found in
    for order, (recorder, run, each) in enumerate(found):
        if each.site.weight not in sites:
            sites[each.site.weight] = site_metadata.bound_site(recorder, run, each)
        site = sites[each.site.weight]
        if recorder is first_runs.setdefault(each.site.weight, recorder):
            site.runs += (order,)
        weights, biases = (_paths(model, run, leaf) for leaf in (each.leaf, each.bias_leaf))
        # A forward on the way to the GEMM can be called on its own, and one that can reach the
        # weight may multiply it on a branch that this run did not take.
        holders = {path for stack in spans[order] for path in stack if path in _stack(each.gemm)}
        owner = max(set.intersection(*map(_prefixes, spans[order])), key=len, default=("",))
        whole = owner[-1] if _hides_the_policy(recorder, each, owner[-1]) else None
        holders = (holders - set(owner[:-1])) | _reaching(modules, weights[0], whole)
        if not _below(owner[-1], weights):
            holders.add("")
            spans[order].append(("",))
        for path in holders:
            if (own := _below(path, weights)) and site not in bindings[path].sites:
                bindings[path].sites.append(site)
                bindings[path].paths.append((own, _below(path, biases)))
    scopes = _scopes(spans)
    for path in _continuing(scopes) & set(bindings):
        bindings[path].joins = True
    stacks = {stack for node in everything for stack in _prefixes(_stack(node))}
    scopes += [{stack} for stack in stacks if stack[-1] in bindings]
    for stack in {_stack(node) for node in contracted}.difference(*scopes):
        scopes.append({stack})
        bindings[stack[-1]].op_contracts = op_contracts
    met = {nodes.call_of(node).name for node in contracted}
    for binding in bindings.values():
        binding.op_contracts, binding.met = op_contracts, met
    edges = [(n, user) for *_, each in found for n in each.region for user in n.users]
    receivers = {path for n, user in edges for path in _stack(user) if path not in _stack(n)}
    paused = _paused(scopes, everything)
    for path in paused | ({""} if bindings else set()):
        bindings[path].receives = path in receivers
    for name, site in sites.items():
        site_metadata.note_dtypes(site, *next(f for f in found if f[2].site.weight == name), paused)
    scoped, entries = set(bindings), dict[str, TokenInput]()
    for recorder, run in runs:
        layout = token_rows.layout_of(recorder, run)
        entries = layout.entries | entries
        for name in (name for name in sites if first_runs[name] is recorder):
            _note_rows(sites[name], layout.routers.get(name))
    for path in [*bindings, *(path for path, own in entries.items() if own.parameters)]:
        bindings[path].scoped, bindings[path].entry = path in scoped, entries.get(path)
    bindings.update(copies.of_adapters(modules, bindings))
    ran = {path for node in everything for path in _stack(node)}
    bindings.update(copies.of_layers(modules, bindings, ran))
    for path, part in body_plan.plan(model, policy).items():
        if path not in bindings:
            bindings[path].scoped, bindings[path].entry = False, entries.get(path)
        bindings[path].body = part
    return [(modules[path], binding) for path, binding in bindings.items()]


def _note_rows(site: BoundSite, rows: tuple[tuple[str, ...], list[int]] | None) -> None:
    """Tell a router the orders of its rows. The calls on the chunks of one batch are one turn."""
    if isinstance(site.choice, Choice) and rows is None:
        site.choice = "the example run does not show which token each of its rows is"
    elif isinstance(site.choice, Choice) and rows is not None:
        site.choice = site.choice._replace(orders=rows[0])
        site.runs = tuple(site.runs[call] for call in rows[1])


def _paths(model: nn.Module, context: Context, leaf: Node | None) -> list[Path]:
    """Return every way from the model to a tensor, the one that names it first."""
    owners = context.view.owners(leaf) if leaf else []
    return [
        (*path.split(".") * bool(path), owner.name.rpartition(".")[2])
        for owner in owners
        for path, module in model.named_modules(remove_duplicate=False)
        if module is owner.module
    ]


def _below(module: str, paths: list[Path]) -> Path | None:
    start = tuple(module.split(".")) if module else ()
    return next((path[len(start) :] for path in paths if path[: len(start)] == start), None)


def _hides_the_policy(recorder: Recorder, found: Found, module: str) -> bool:
    """Whether all that a router's module returns has the dtype that it had with no policy."""
    if found.site.role != "router" or not found.rule or found.rule.output_dtype != ("float32",):
        return False
    for node in recorder.returned.get(module, [None]):
        if node is None or (
            nodes.tensor_of(node).dtype in dtypes.HALVES
            and found.region.get(node) != region.WEIGHTS
        ):
            return False
    return True


def _reaching(modules: dict[str, nn.Module], weight: Path, whole: str | None) -> set[str]:
    """Return the module that holds the weight, its parent, and any further up that names it.

    A parent that only calls the router `whole` is left out, and so pays nothing.
    """
    way = [".".join(weight[:depth]) for depth in range(len(weight))]
    forwards = {p: getattr(modules[p].forward, "__func__", None) for p in way if p in modules}
    way = [path for path, forward in forwards.items() if forward is not nn.Module.forward]
    # An adapter's wrapper passes for the module within it, and hands out its weight.
    named = names.module_path(".".join(weight))
    holder = next((name for name in named.split(".")[::-1] if not name.isdigit()), "") or weight[-1]
    within, found = sum(path.startswith(f"{named}.") for path in way), set()
    for i, path in enumerate(way):
        near, below = i >= len(way) - 2 - within, [modules[p] for p in way[i + 1 :]]
        but_calls = near and way[i + 1 :] == [whole] and weight[-2] == holder
        certain = near and not but_calls
        if certain or bytecode_analysis.may_reach(modules[path], below, holder, but_calls):
            found.add(path)
    return found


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


def _continuing(scopes: list[set[Stack]]) -> set[str]:
    """Return the modules whose forward shares a scope with the one that calls it."""
    return {stack[-1] for scope in scopes for stack in scope if stack[:-1] in scope}


def _paused(scopes: list[set[Stack]], everything: list[Node]) -> set[str]:
    """Return the modules that are called from a scope but are no part of it."""
    covered = set().union(*scopes)
    above_a_scope = set().union(*map(_prefixes, covered))
    sizes = Counter(stack for node in everything for stack in _prefixes(_stack(node)))
    return {
        stack[-1]
        for stack, size in sizes.items()
        if stack[:-1] in covered and (size >= _WORTH_PAUSING or stack in above_a_scope)
    } - _continuing(scopes)


def _span(found: Found, contracted: list[Node]) -> list[Stack]:
    """Return where the site's calls ran, from those that prepare its weight and bias on."""
    members = [found.gemm]
    followed = found.site.status == "applied" or site_metadata.is_unruled_router(found)
    if followed and found.parts is not None:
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
