"""The `torch.compile` backend: run the passes, then hand the graph to Inductor."""

import os
import traceback
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn
from torch.fx import Graph, GraphModule

from fxprecision import torch_private
from fxprecision.binding import wrapper
from fxprecision.errors import PolicyError, suggest
from fxprecision.ir.spec import KERNELS
from fxprecision.ops import witness
from fxprecision.passes import runner
from fxprecision.passes.context import Context
from fxprecision.passes.graph import nodes
from fxprecision.passes.graph.naming import Names
from fxprecision.policy.model import Policy, PolicySource, resolve
from fxprecision.report.dumps import Dump

_OWN_OPTIONS = ("policy", "dump", "kernel", "mode")

# For `verify`: every policy compiled with, by fingerprint, and the last for each model.
policies: dict[str, Policy] = {}
compiled_with: weakref.WeakKeyDictionary[nn.Module, Policy] = weakref.WeakKeyDictionary()


def context_for(graphs: list[Graph], named: "PolicySource | None") -> Context:
    """Prepare the passes for the graph that Dynamo is compiling. A bound policy comes first."""
    policy = resolve(named)
    names = Names.of_dynamo(graphs, policy)
    read = {id(tensor) for tensor in names.tensors.values()}
    sites = [s for root in names.roots for s in wrapper.sites_in(root) if id(s.weight()) in read]
    for site in sites:
        if named is not None and site.policy != policy:
            raise PolicyError(
                f"{site.name} is bound to {site.policy!r} by fxprecision.apply, but the compiler "
                f"was given {policy!r}; leave the option out, or remove the binding"
            )
    bound = {id(site.weight()): (site.name, site.rule) for site in sites}
    broken = torch_private.ends_in_graph_break()
    return Context(graphs, sites[0].policy if sites else policy, names, broken, bound=bound)


def run_passes(context: Context, folder: Any = None) -> Dump | None:
    """Rewrite the graphs in place, with a dump if one is asked for."""
    folder = folder or os.environ.get("FXPRECISION_DUMP")
    dump = Dump(folder) if folder else None
    runner.run(context, dump=dump)
    runner.warn(context)
    policies[context.policy.fingerprint] = context.policy
    for root in context.names.roots:
        compiled_with[root] = context.policy
    recompile(context)
    return dump


def recompile(context: Context) -> None:
    for graph in context.graphs:
        if graph.owning_module is not None:
            graph.owning_module.recompile()


def _inductor_patches(mode: str | None, options: dict[str, Any]) -> dict[str, Any]:
    rest = {key: value for key, value in options.items() if key not in _OWN_OPTIONS}
    known = torch_private.inductor_options() if rest else {}
    for key in rest:
        if str(key).replace("-", "_") not in known:
            raise ValueError(f"unknown option {key!r}; {suggest(key, [*_OWN_OPTIONS, *known])}")
    return torch_private.inductor_patches(options.get("mode", mode), rest)


def _with_witness(compiled: Callable[..., Any], context: Context) -> Callable[..., Any]:
    """A CUDA graph replays without Python, so tell `verify` here what the ops would have."""
    inputs = [context.stored(node) for node in context.graphs[0].find_nodes(op="placeholder")]
    positions = {id(tensor): i for i, tensor in enumerate(inputs) if tensor is not None}
    sites = [
        (positions[key], nodes.spec_of(found.gemm).encode())
        for found in context.lowered()
        if (key := id(context.stored(found.leaf))) in positions
    ]

    def run(*arguments: Any) -> Any:
        for position, spec in sites if witness.watchers else ():
            witness.note(torch_private.local_shard(arguments[position]), spec)  # type: ignore[arg-type]
        return compiled(*arguments)

    return run


class _Backend:
    """What `torch.compile(backend="fxprecision")` finds through the package's entry point."""

    __name__ = "fxprecision"

    def __call__(
        self,
        module: GraphModule,
        inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: dict[str, Any] | None = None,
    ) -> Callable[..., Any]:
        options = options or {}
        patches = _inductor_patches(mode, options)
        kernel = options.get("kernel", "auto")
        if kernel not in KERNELS:
            raise ValueError(f"unknown kernel {kernel!r}; {suggest(kernel, KERNELS)}")
        context = context_for(nodes.graphs_in(module), options.get("policy"))
        context.kernel, context.autotune = kernel, bool(patches.get("max_autotune"))
        dump = run_passes(context, options.get("dump"))
        try:
            compiled = torch_private.compile_with_inductor(module, inputs, patches)
        except Exception as error:
            if dump and not torch_private.is_restart(error):
                dump.write("error.txt", traceback.format_exc())
            raise
        replayed = patches.get("triton.cudagraphs") and context.lowered()
        return _with_witness(compiled, context) if replayed else compiled

    def reset(self) -> None:
        """Called by `torch.compiler.reset`."""
        torch_private.reset_cuda_graphs()


backend = _Backend()
