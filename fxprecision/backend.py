"""The `torch.compile` backend: run the passes, then hand the graph to Inductor."""

import functools
import traceback
from collections.abc import Sequence
from typing import Any

from torch.fx import GraphModule

from fxprecision import events
from fxprecision._torch import compilation, dispatcher, patches
from fxprecision.aliases import Function, Kwargs
from fxprecision.binding import wrapper_methods
from fxprecision.body.torch_calls import fused_call
from fxprecision.compiler import dynamo, fusion
from fxprecision.errors import suggest, warn
from fxprecision.ir.spec import KERNELS
from fxprecision.passes.context import Context
from fxprecision.passes.graph import nodes
from fxprecision.report.bound import policy_of
from fxprecision.tracing import rounded

_OWN_OPTIONS = ("policy", "dump", "kernel", "mode")


def _inductor_patches(mode: str | None, options: Kwargs) -> Kwargs:
    rest = {key: value for key, value in options.items() if key not in _OWN_OPTIONS}
    known = compilation.inductor_options() if rest else {}
    for key in rest:
        if str(key).replace("-", "_") not in known:
            raise ValueError(f"unknown option {key!r}; {suggest(key, [*_OWN_OPTIONS, *known])}")
    return compilation.inductor_patches(options.get("mode", mode), rest)


def _announcing_sites(compiled: Function, context: Context) -> Function:
    """Wrap a compiled graph so that it tells `watch` of its sites on each call.

    The ops do that themselves, but a replayed CUDA graph runs none of their Python.
    """
    inputs = [context.stored(node) for node in context.graphs[0].find_nodes(op="placeholder")]
    positions = {id(tensor): i for i, tensor in enumerate(inputs) if tensor is not None}
    sites = [
        (positions[key], nodes.spec_of(found.gemm).encode())
        for found in context.lowered()
        if (key := id(context.stored(found.leaf))) in positions
    ]

    def run(*arguments: Any) -> Any:
        for position, spec in sites if events.graphed_sites else ():
            events.graphed_sites.emit((dispatcher.local_shard(arguments[position]), spec))
        return compiled(*arguments)

    return run


def _warn_of_rounded_values(context: Context) -> None:
    """A backend cannot restore them, since the graph has been traced for their dtypes."""
    for model in context.view.roots[:1]:
        with dispatcher.real_tensors():
            found = rounded.in_model(model, [context]) if policy_of(model) is None else []
        for each in found[:1]:
            warn(each.warning())


class _Backend:
    """What `torch.compile(backend="fxprecision")` finds through the package's entry point.

    It runs the passes on each of Dynamo's graphs, and hands the result to Inductor. Its `options`
    are "policy", "kernel", "dump" and "mode", and any of Inductor's; docs/debugging.md lists them.
    """

    __name__ = "fxprecision"

    def __call__(
        self,
        module: GraphModule,
        inputs: Sequence[object],
        *,
        mode: str | None = None,
        options: Kwargs | None = None,
    ) -> Function:
        options = options or {}
        settings = _inductor_patches(mode, options)
        kernel = options.get("kernel", "auto")
        if kernel not in KERNELS:
            raise ValueError(f"unknown kernel {kernel!r}; {suggest(kernel, KERNELS)}")
        context = dynamo.context_for(nodes.graphs_in(module), options.get("policy"))
        context.kernel, context.autotune = kernel, bool(settings.get("max_autotune"))
        context.fuses_on = functools.cache(functools.partial(fusion.is_exact, settings))
        dump = dynamo.run_passes(context, options.get("dump"))
        if any(graph.find_nodes(op="call_function", target=fused_call) for graph in context.graphs):
            settings = fusion.FAST | settings | fusion.EXACT
        dynamo.warn_of_eager_code(context)
        _warn_of_rounded_values(context)
        try:
            compiled = compilation.compile_with_inductor(module, inputs, settings)
        except Exception as error:
            if dump and not compilation.is_restart(error):
                dump.write("error.txt", traceback.format_exc())
            raise
        replayed = settings.get("triton.cudagraphs") and context.lowered()
        return _announcing_sites(compiled, context) if replayed else compiled

    def reset(self) -> None:
        """Called by `torch.compiler.reset`."""
        compilation.reset_cuda_graphs()


backend = _Backend()
patches.keep_chunked_losses_in_graphs(backend.__name__)
patches.around_wrapped_methods(backend, wrapper_methods.under_the_policy)
