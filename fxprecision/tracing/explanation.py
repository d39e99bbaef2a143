"""`explain`: what the backend would do to a model, with no kernel built."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule

from fxprecision._torch import nn_modules, patches
from fxprecision.aliases import Function
from fxprecision.compiler import dynamo
from fxprecision.kernels import dispatch
from fxprecision.passes import runner
from fxprecision.passes.context import Context
from fxprecision.passes.findings import unmatched_rules
from fxprecision.passes.graph import nodes
from fxprecision.policy.model import Policy, PolicySource, resolve
from fxprecision.report.bound import policy_of, sites_in
from fxprecision.report.sites import NO_GRAPH, SPLIT, Site
from fxprecision.report.tables import Report
from fxprecision.tracing import recording


def explain(
    model: nn.Module,
    args: object = (),
    kwargs: Mapping[str, object] | None = None,
    *,
    policy: "PolicySource | None" = None,
) -> Report:
    """List every router and head, and what `torch.compile(backend="fxprecision")` does to it.

    The model runs twice on the example inputs: eagerly, to find every site, and under Dynamo, to
    see which of them reach a graph. No kernel is built, and the model is left as it was.

    Args:
        model: Any module, compiled or not.
        args: Positional example inputs, as a tuple. A Hugging Face text model needs none.
        kwargs: Keyword example inputs.
        policy: A preset's name, a YAML or JSON file, a dict or a `Policy`. The default is the
            bound one, or else `$FXPRECISION_POLICY`, or else "accurate".

    Returns:
        A report. Print it for a table, or read its `sites` and `to_json()`.

    Raises:
        PolicyError: If the policy cannot be read.
        ValueError: If the model needs example inputs, and none are given.

    Example:
        >>> model = torch.nn.Sequential()
        >>> model.add_module("lm_head", torch.nn.Linear(64, 500, dtype=torch.bfloat16))
        >>> x = torch.randn(2, 64).bfloat16()
        >>> [(site.weight, site.status) for site in fxprecision.explain(model, (x,)).sites]
        [('lm_head.weight', 'applied')]
    """
    inputs = recording.example_inputs(model, args, kwargs)
    inner = nn_modules.uncompiled(model)
    loaded = (policy_of(inner) if policy is None else None) or resolve(policy)
    return combine(inner, whole_model(inner, inputs, loaded), in_graphs(inner, inputs, loaded))


def whole_model(model: nn.Module, inputs: recording.Inputs, policy: Policy) -> Context:
    """Run the passes as if the whole model were one graph."""
    context = recording.survey(model, inputs, policy)
    context.notes += unmatched_rules(policy, context.report().sites)
    runner.run(context, runner.REWRITES)
    return context


def in_graphs(model: nn.Module, inputs: recording.Inputs, policy: Policy) -> dict[int, Site | None]:
    """Return, by id, each tensor that a graph reads, with its site if it is one there."""
    reached: dict[int, Site | None] = {}

    def inspect(module: GraphModule, _: Sequence[object]) -> Function:
        context = dynamo.context_for(nodes.graphs_in(module), policy)
        context.strict = False
        runner.run(context)
        context.view.finish()
        sites = {id(context.stored(found.leaf)): found.site for found in context.found}
        placeholders = module.graph.find_nodes(op="placeholder")
        by_position = [sites.get(id(context.stored(node))) for node in placeholders]

        def run(*arguments: object) -> Any:  # one graph may serve many layers
            for value, site in zip(arguments, by_position, strict=True):
                reached[id(value)] = site or reached.get(id(value))
            return module(*arguments)

        return run

    with (
        recording.rehearsal(model, inputs) as (args, kwargs),
        patches.borrowed_dynamo(inspect) as compile_,
        dispatch.reference_only(),
        torch.no_grad(),
    ):
        compile_(model)(*args, **kwargs)
    return reached


def combine(model: nn.Module, whole: Context, reached: dict[int, Site | None]) -> Report:
    """Return a report of the whole model's sites, with what Dynamo's graphs made of each."""
    bound = {site.name for site in sites_in(model)}
    sites: dict[str, Site] = {}
    for found in whole.found:
        site, key = found.site, id(whole.stored(found.leaf))
        compiled = reached.get(key)
        if site.status != "applied" or site.weight in sites:
            pass
        elif compiled is not None and compiled.role == site.role:
            own = ["weight", "module", "evidence", "before", "selection_bias"]
            if site.weight in bound:  # its casts were dealt with before any graph was made
                own += ["casts_removed", "roundings_removed", "roundings_added"]
            site = dataclasses.replace(compiled, **{name: getattr(site, name) for name in own})
        elif site.weight in bound:
            site.fused, site.op = [], "linear"
            site.notes = ["it reaches no compiled graph, and runs eagerly under the bound policy"]
        else:
            split = key in reached and site.role == "router"
            plain = (site.role, site.weight, site.module, site.evidence, site.shape, site.before)
            site = Site(*plain, site.rule, selection_bias=site.selection_bias)
            site.skip(SPLIT if split else NO_GRAPH)
        sites.setdefault(site.weight, site)
    shown = set(map(str, whole.body.findings if whole.body else ()))
    notes = [note for note in dict.fromkeys([*whole.notes, *whole.warnings]) if note not in shown]
    return Report(whole.policy, list(sites.values()), notes, whole.body)
