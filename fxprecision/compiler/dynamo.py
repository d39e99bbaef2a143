"""Running the passes on a graph from Dynamo or from an export, and telling the user of gaps."""

import contextlib
import os
import sys
from typing import cast

import torch
from torch import nn
from torch.fx import Graph

from fxprecision import events
from fxprecision._torch import compilation, dispatcher, nn_modules
from fxprecision.body import rotary
from fxprecision.compiler.views import DynamoView
from fxprecision.errors import PolicyError, warn
from fxprecision.ir import dtypes
from fxprecision.kernels import dispatch
from fxprecision.kernels.gpu import hardware, source, tiles
from fxprecision.kernels.problem import Problem
from fxprecision.passes import findings, runner
from fxprecision.passes.context import Context, Found
from fxprecision.passes.graph import nodes
from fxprecision.passes.graph.nodes import tensor_of
from fxprecision.passes.lower import device_of, tail_of
from fxprecision.policy.model import Policy, PolicySource, body_rules, resolve
from fxprecision.report.bound import policy_of, state_of, states_in, weights_in
from fxprecision.report.tables import Dump
from fxprecision.semantics import contracts, names
from fxprecision.semantics.names import shared_name

_REMEDY = "fxprecision.apply(model) covers that"


def context_for(graphs: list[Graph], named: "PolicySource | None") -> Context:
    """Prepare the passes for the graph that Dynamo is compiling. A bound policy comes first."""
    policy = resolve(named)
    view = DynamoView(graphs, policy)
    read = {id(tensor) for tensor in view.tensors.values()}
    sites = {k: s for root in view.roots for k, s in weights_in(root).items() if k in read}
    for site in sites.values():
        if named is not None and site.policy != policy:
            raise PolicyError(
                f"{site.name} is bound to {site.policy!r} by fxprecision.apply, but the compiler "
                f"was given {policy!r}; leave the option out, or remove the binding"
            )
    if named is None:  # a graph of the body alone reads no site
        bound = (policy_of(root) for root in view.roots)
        policy = next((each for each in bound if each and body_rules(each)), policy)
    policy = next((site.policy for site in sites.values()), policy)
    return Context(view, policy, bound={key: (s.name, s.rule) for key, s in sites.items()})


def run_passes(context: Context, folder: str | None = None) -> Dump | None:
    """Rewrite the graphs in place, with a dump if one is asked for."""
    folder = folder or os.environ.get("FXPRECISION_DUMP")
    dump = Dump(folder) if folder else None
    met = findings.contracts_met([context])
    runner.run(context, dump=dump)
    for found in context.lowered() if dump else ():
        for tokens, text in triton_sources(context, found).items():
            dump.write(f"triton_{found.site.weight}_{tokens}.py", text)  # type: ignore[union-attr]
    view = context.view
    for root in view.roots:
        state_of(root).policy = context.policy
        state_of(root).met |= met
    if context.body is not None and view.roots:
        known = state_of(view.roots[0]).body_findings
        told_of = {str(finding) for finding in known}
        context.warnings = [line for line in context.warnings if line not in told_of]
        known += [finding for finding in context.body.findings if finding not in known]
    told: set[str] = set()
    for root, weights in view.names_by_root():
        entry = state_of(root)
        entry.read |= weights
        entry.sites |= {f.site.weight: f.site for f in context.found if f.site.weight in weights}
        entry.dismissed |= weights.intersection(context.dismissed)
        told |= entry.told
        entry.told |= {s.weight for s in context.suspects if s.weight in weights}
    new = {s.weight: str(s) for s in context.suspects if s.weight not in told}
    for message in dict.fromkeys([*context.warnings, *new.values()]):
        warn(message)
    view.finish()
    return dump


def triton_sources(context: Context, found: Found) -> dict[str, str]:
    """Return the Triton module that a GPU runs for this site, at a few token counts."""
    spec, tail = nodes.spec_of(found.gemm), tail_of(found)
    op = found.gemm
    x_dtype, w_dtype = (tensor_of(node).dtype for node in op.args[:2])
    if dispatch.family(spec, torch.device("cuda"), x_dtype, w_dtype) != dispatch.TRITON:
        return {}
    fourth = {"route": "selection_bias", "stats": "labels"}.get(tail)
    given = {"bias": op.args[2], fourth: op.args[3]}
    given |= {"per_token": op.args[-2]} if tail == "stats" else {}
    named = {name: tensor_of(node) for name, node in given.items() if name and node}
    gpu, (n, k) = hardware.gpu_of(device_of(context, found)), tensor_of(op.args[1]).shape
    gpu = hardware.GPUS["sm_90"] if gpu == hardware.INTERPRETER else gpu
    weight, texts = torch.empty((int(n), int(k)), dtype=w_dtype, device="meta"), {}
    for tokens in (1, 64, 4096):
        x = torch.empty((tokens, int(k)), dtype=x_dtype, device="meta")
        problem = Problem.of(tail, spec, x, weight, named)
        tile = next(tile for tile in tiles.candidates(problem, gpu) if tile != tiles.CUBLAS)
        texts[f"M{tokens}"] = source.generate(problem, tile, gpu)
    return texts


def warn_of_eager_code(context: Context) -> None:
    """Tell the user where Dynamo leaves sites to eager code, which no backend can reach."""
    unbound = [f for f in context.lowered() if id(context.stored(f.leaf)) not in context.bound]
    if unbound and compilation.is_last_compilation():
        warn(
            f"the code of {unbound[0].site.weight} has reached Dynamo's recompile limit, so any "
            f"further kind of input runs it eagerly, outside the policy; {_REMEDY}"
        )
    if not any(policy_of(root) for root in context.view.roots):
        _warn_of_impossible(context.policy)
        _warn_of_what_apply_mends(context)
    running = compilation.outermost_compiled_call()
    if running is None or not context.view.roots:
        return
    target, at_the_end = running
    whole = isinstance(target, nn.Module)
    model = nn_modules.uncompiled(cast(nn.Module, target)) if whole else context.view.roots[0]
    told = state_of(model).told
    if "eager code" in told or policy_of(model) is not None:
        return
    told.add("eager code")
    if nn_modules.compiles_only_decoding(model):
        warn(
            "generate() compiles only its decoding steps, so the prompt and the first new token "
            f"run outside the policy; {_REMEDY}"
        )
    stack = contextlib.ExitStack()
    seen = stack.enter_context(events.op_calls.collected())
    roots, policy = context.view.roots, context.policy

    def check() -> None:
        stack.close()
        if sys.exc_info()[0] is None:
            _warn_of_unseen(model, whole, roots, policy, seen)
            entries = [entry for each in (model, *roots) for _, entry in states_in(each)]
            if whole:
                _warn_of_contracts(policy, set().union(*(entry.met for entry in entries)))

    at_the_end.append(check)


def _warn_of_what_apply_mends(context: Context) -> None:
    """Name what breaks a body rule's promise outside the ops, where a backend changes nothing."""
    view = context.view
    if not body_rules(context.policy) or not view.roots:
        return
    model, lines = view.roots[0], []
    inputs = [n for n in context.graphs[0].find_nodes(op="placeholder") if tensor_of(n) is not None]
    given = [str(n.target) for n in inputs if not view.is_state(n) and not nodes.is_float(n)]
    placed = any("position_ids" in name for name in given)
    if getattr(model, "main_input_name", None) == "input_ids":
        finds_packing = any("diff" in f"{n.target} {n.args[:1]}" for n in context.graphs[0].nodes)
        masked = len(given) > 1 or any("attention_mask" in str(n.target) for n in inputs)
        if masked and not placed:
            lines.append("without position_ids, the model counts padding as positions")
        elif placed and len(given) == 2 and not finds_packing:
            lines.append("without use_cache=False, packed sequences see each other")
    for path, module in model.named_modules():
        if longest := rotary.rescales_beyond(module):
            warn(rotary.limit(path, longest))
    halves = [t for t in view.tensors.values() if t.dtype in dtypes.HALVES]
    if halves and torch.is_autocast_enabled(halves[0].device.type):
        lines.append("autocast rounds what the model keeps in fp32, and a sampler would not")
    for line in lines:
        warn(f"{line}; {_REMEDY}")


def _warn_of_impossible(policy: Policy) -> None:
    """Complain of the contracts that no graph can meet, whatever the model calls."""
    plain = {each.op for each in policy.contracts if each.is_function}
    why = f"Dynamo traces into a Python function before any backend runs; {_REMEDY}"
    for line in contracts.warnings_for(
        contracts.unmet(policy, contracts.by_op(policy).keys() - plain, why)
    ):
        warn(line)


def _warn_of_contracts(policy: Policy, met: set[str]) -> None:
    """After a first compiled call, name the registered ops that were in none of its graphs."""
    ops = {op.contract for op in contracts.by_op(policy).values() if not op.contract.is_function}
    lines = contracts.unmet(policy, met, f"it reached no compiled graph; {_REMEDY}")
    for line in contracts.warnings_for({c: line for c, line in lines.items() if c in ops}):
        warn(line)


def _warn_of_unseen(
    model: nn.Module, whole: bool, roots: list[nn.Module], policy: Policy, seen: list[events.OpCall]
) -> None:
    """After a first compiled call, name what looks like a site and was in none of its graphs."""
    inside, ran = {id(p) for p in model.parameters()}, {each.address for each in seen}
    root = next((r for r in roots if inside <= {id(p) for p in r.parameters()}), model)
    entry, missed = state_of(root), dict[str, list[str]]()
    tables = [f"{p}.weight" for p, m in root.named_modules() if isinstance(m, nn.Embedding)]
    if not whole and not entry.read.intersection(tables):
        return  # a function that runs some part of the model
    # One graph may serve every layer, and what it found of the first holds for them all.
    judged = {names.family(n) for n in entry.read if n not in entry.sites or entry.sites[n].reason}
    for role, name, tensor in findings.named_like_sites(root, policy):
        known = name in entry.read or names.family(name) in judged
        known = known or dispatcher.local_shard(tensor).data_ptr() in ran
        if id(tensor) in inside and not known and (whole or role == "router"):
            missed.setdefault(names.family(name), []).append(name)
    for weights in missed.values():
        warn(
            f"{shared_name(weights)} reached no compiled graph. If Dynamo left it to eager code, "
            f"as it does with checkpointed layers, it ran outside the policy; {_REMEDY}"
        )
