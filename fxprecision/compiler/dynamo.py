"""Running the passes on a graph from Dynamo or from an export, and telling the user of gaps."""

import contextlib
import os
import sys
import warnings
from typing import Any

import torch
from torch import nn
from torch.fx import Graph

from fxprecision import events, torch_private
from fxprecision.body import rotary
from fxprecision.compiler import triton_dump
from fxprecision.compiler.views import DynamoView
from fxprecision.errors import PolicyError, PrecisionWarning
from fxprecision.ir import dtypes
from fxprecision.passes import findings, runner
from fxprecision.passes.context import Context
from fxprecision.passes.graph import nodes
from fxprecision.policy.model import Policy, PolicySource, body_rules, resolve
from fxprecision.report import compile_state
from fxprecision.report.bound import policy_of, weights_in
from fxprecision.report.dumps import Dump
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


def run_passes(context: Context, folder: Any = None) -> Dump | None:
    """Rewrite the graphs in place, with a dump if one is asked for."""
    folder = folder or os.environ.get("FXPRECISION_DUMP")
    dump = Dump(folder) if folder else None
    met = findings.contracts_met([context])
    runner.run(context, dump=dump)
    for found in context.lowered() if dump else ():
        for tokens, text in triton_dump.triton_sources(context, found).items():
            dump.write(f"triton_{found.site.weight}_{tokens}.py", text)  # type: ignore[union-attr]
    view = context.view
    for root in view.roots:
        compile_state.entry_of(root).policy = context.policy
        compile_state.entry_of(root).met |= met
    if context.body is not None and view.roots:
        known = compile_state.entry_of(view.roots[0]).body_findings
        told_of = {str(finding) for finding in known}
        context.warnings = [line for line in context.warnings if line not in told_of]
        known += [finding for finding in context.body.findings if finding not in known]
    told: set[str] = set()
    for root, weights in view.names_by_root():
        entry = compile_state.entry_of(root)
        entry.read |= weights
        entry.sites |= {f.site.weight: f.site for f in context.found if f.site.weight in weights}
        entry.dismissed |= weights.intersection(context.dismissed)
        told |= entry.told
        entry.told |= {s.weight for s in context.suspects if s.weight in weights}
    new = {s.weight: str(s) for s in context.suspects if s.weight not in told}
    for message in dict.fromkeys([*context.warnings, *new.values()]):
        _warn(message)
    view.finish()
    return dump


def _warn(message: str) -> None:
    warnings.warn(f"fxprecision: {message}", PrecisionWarning, stacklevel=4)


def warn_of_eager_code(context: Context) -> None:
    """Tell the user where Dynamo leaves sites to eager code, which no backend can reach."""
    unbound = [f for f in context.lowered() if id(context.stored(f.leaf)) not in context.bound]
    if unbound and torch_private.is_last_compilation():
        _warn(
            f"the code of {unbound[0].site.weight} has reached Dynamo's recompile limit, so any "
            f"further kind of input runs it eagerly, outside the policy; {_REMEDY}"
        )
    if not any(policy_of(root) for root in context.view.roots):
        _warn_of_impossible(context.policy)
        _warn_of_what_apply_mends(context)
    running = torch_private.outermost_compiled_call()
    if running is None or not context.view.roots:
        return
    target, at_the_end = running
    whole = isinstance(target, nn.Module)
    model = torch_private.uncompiled(target) if whole else context.view.roots[0]
    told = compile_state.entry_of(model).told
    if "eager code" in told or policy_of(model) is not None:
        return
    told.add("eager code")
    if torch_private.compiles_only_decoding(model):
        _warn(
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
            entries = [
                entry for each in (model, *roots) for _, entry in compile_state.entries_in(each)
            ]
            if whole:
                _warn_of_contracts(policy, set().union(*(entry.met for entry in entries)))

    at_the_end.append(check)


def _warn_of_what_apply_mends(context: Context) -> None:
    """Name what breaks a body rule's promise outside the ops, where a backend changes nothing."""
    view = context.view
    if not body_rules(context.policy) or not view.roots:
        return
    model, lines = view.roots[0], []
    inputs = [
        n for n in context.graphs[0].find_nodes(op="placeholder") if nodes.tensor_of(n) is not None
    ]
    given = [str(n.target) for n in inputs if not view.is_state(n) and not nodes.is_float(n)]
    placed = any("position_ids" in name for name in given)
    if getattr(model, "main_input_name", None) == "input_ids":
        finds_packing = any("diff" in f"{n.target} {n.args[:1]}" for n in context.graphs[0].nodes)
        if not placed and (
            len(given) > 1 or any("attention_mask" in str(n.target) for n in inputs)
        ):
            lines.append("without position_ids, the model counts padding as positions")
        elif placed and len(given) == 2 and not finds_packing:
            lines.append("without use_cache=False, packed sequences see each other")
    for path, module in model.named_modules():
        if longest := rotary.rescales_beyond(module):
            _warn(rotary.limit(path, longest))
    halves = [t for t in view.tensors.values() if t.dtype in dtypes.HALVES]
    if halves and torch.is_autocast_enabled(halves[0].device.type):
        lines.append("autocast rounds what the model keeps in fp32, and a sampler would not")
    for line in lines:
        _warn(f"{line}; {_REMEDY}")


def _warn_of_impossible(policy: Policy) -> None:
    """Complain of the contracts that no graph can meet, whatever the model calls."""
    plain = {each.op for each in policy.contracts if each.is_function}
    why = f"Dynamo traces into a Python function before any backend runs; {_REMEDY}"
    for line in contracts.warnings_for(
        contracts.unmet(policy, contracts.by_op(policy).keys() - plain, why)
    ):
        _warn(line)


def _warn_of_contracts(policy: Policy, met: set[str]) -> None:
    """After a first compiled call, name the registered ops that were in none of its graphs."""
    ops = {op.contract for op in contracts.by_op(policy).values() if not op.contract.is_function}
    complaints = contracts.unmet(policy, met, f"it reached no compiled graph; {_REMEDY}")
    for line in contracts.warnings_for({c: line for c, line in complaints.items() if c in ops}):
        _warn(line)


def _warn_of_unseen(
    model: nn.Module, whole: bool, roots: list[nn.Module], policy: Policy, seen: list[Any]
) -> None:
    """After a first compiled call, name what looks like a site and was in none of its graphs."""
    inside, ran = {id(p) for p in model.parameters()}, {each.address for each in seen}
    root = next((r for r in roots if inside <= {id(p) for p in r.parameters()}), model)
    entry, missed = compile_state.entry_of(root), dict[str, list[str]]()
    tables = [f"{p}.weight" for p, m in root.named_modules() if isinstance(m, nn.Embedding)]
    if not whole and not entry.read.intersection(tables):
        return  # a function that runs some part of the model
    # One graph may serve every layer, and what it found of the first holds for them all.
    judged = {names.family(n) for n in entry.read if n not in entry.sites or entry.sites[n].reason}
    for role, name, tensor in findings.named_like_sites(root, policy):
        known = name in entry.read or names.family(name) in judged
        known = known or torch_private.local_shard(tensor).data_ptr() in ran
        if id(tensor) in inside and not known and (whole or role == "router"):
            missed.setdefault(names.family(name), []).append(name)
    for weights in missed.values():
        _warn(
            f"{shared_name(weights)} reached no compiled graph. If Dynamo left it to eager code, "
            f"as it does with checkpointed layers, it ran outside the policy; {_REMEDY}"
        )
