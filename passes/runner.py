"""Running the passes in order. The runner owns timing, logging, checks and dumps."""

import logging
import time
import traceback
import warnings
from collections.abc import Callable, Sequence

from fxprecision.errors import PrecisionWarning
from fxprecision.passes.apply_contracts import apply_contracts
from fxprecision.passes.apply_policy import apply_policy
from fxprecision.passes.context import Context
from fxprecision.passes.detect_sites import detect_sites
from fxprecision.passes.fold_casts import fold_casts
from fxprecision.passes.fuse_epilogues import fuse_epilogues
from fxprecision.passes.fuse_log_probs import fuse_log_probs
from fxprecision.passes.fuse_routing import fuse_routing
from fxprecision.passes.graph import nodes
from fxprecision.passes.lower import lower, triton_sources
from fxprecision.passes.match_rules import match_rules
from fxprecision.report.dumps import Dump

Pass = Callable[[Context], None]

ANALYSIS: tuple[Pass, ...] = (detect_sites, match_rules)
FUSIONS: tuple[Pass, ...] = (fold_casts, fuse_epilogues, fuse_routing, fuse_log_probs, lower)
REWRITES: tuple[Pass, ...] = (apply_policy, apply_contracts, *FUSIONS)
PASSES = ANALYSIS + REWRITES

_log = logging.getLogger("fxprecision")


def run(context: Context, passes: Sequence[Pass] = PASSES, dump: Dump | None = None) -> None:
    """Run `passes` over the context's graphs, in place."""
    if dump:
        dump.graph("input", _code(context))
    for graph in context.graphs:
        nodes.link_mutations(graph)
    try:
        for each in passes:
            start = time.perf_counter()
            try:
                each(context)
                if context.lowered():
                    for graph in context.graphs:
                        graph.lint()
            finally:
                _log.debug("%s took %.1f ms", each.__name__, (time.perf_counter() - start) * 1e3)
                if dump:
                    dump.graph(each.__name__, _code(context))
        for found in context.lowered() if dump else ():
            for tokens, text in triton_sources(context, found).items():
                dump.write(f"triton_{found.site.weight}_{tokens}.py", text)  # type: ignore[union-attr]
    except Exception:
        if dump:
            dump.write("error.txt", traceback.format_exc())
        raise
    finally:
        if dump:
            dump.report(context.report())
    if context.found:
        _log.info("%s", context.report())


def warn(context: Context) -> None:
    for message in dict.fromkeys(context.warnings):
        warnings.warn(f"fxprecision: {message}", PrecisionWarning, stacklevel=3)


def _code(context: Context) -> str:
    return "\n".join(graph.python_code("self", verbose=True).src for graph in context.graphs)
