"""Running the passes in order. The runner owns timing, logging, checks and dumps."""

import logging
import time
import traceback
from collections.abc import Callable, Sequence

from fxprecision.passes.apply_contracts import apply_contracts
from fxprecision.passes.apply_policy import apply_policy
from fxprecision.passes.canonicalise import canonicalise, restore_forms
from fxprecision.passes.context import Context
from fxprecision.passes.detect_sites import detect_sites
from fxprecision.passes.fold_casts import fold_casts
from fxprecision.passes.fuse_epilogues import fuse_epilogues
from fxprecision.passes.fuse_log_probs import fuse_log_probs
from fxprecision.passes.fuse_routing import fuse_routing
from fxprecision.passes.graph import nodes, verifier
from fxprecision.passes.graph.verifier import Snapshot
from fxprecision.passes.lower import lower
from fxprecision.passes.lower_body import lower_body, open_calls
from fxprecision.passes.match_rules import match_rules
from fxprecision.policy.model import body_rules
from fxprecision.report.tables import Dump

Pass = Callable[[Context], None]

ANALYSIS: tuple[Pass, ...] = (canonicalise, detect_sites, match_rules, restore_forms)
FUSIONS: tuple[Pass, ...] = (fold_casts, fuse_epilogues, fuse_routing, fuse_log_probs, lower)
REWRITES: tuple[Pass, ...] = (apply_policy, apply_contracts, open_calls, *FUSIONS, lower_body)
PASSES = ANALYSIS + REWRITES
# These leave every value as it is, but for the dtypes that a contract states.
_UNCHECKED = (*ANALYSIS, apply_contracts, open_calls, lower, lower_body)
# Their kernels round otherwise than the body's, so under its rule Inductor fuses those steps.
_OTHER_BITS = (fuse_epilogues, fuse_routing)

_log = logging.getLogger("fxprecision")


def run(context: Context, passes: Sequence[Pass] = PASSES, dump: Dump | None = None) -> None:
    """Run `passes` over the context's graphs, in place."""
    left_out = _OTHER_BITS if body_rules(context.policy) else (open_calls, lower_body)
    passes = [each for each in passes if each not in left_out]
    if dump:
        dump.graph("input", _code(context))
    for graph in context.graphs:
        nodes.link_mutations(graph)
    try:
        for each in passes:
            start = time.perf_counter()
            try:
                _checked(each, context)
                if context.lowered():
                    for graph in context.graphs:
                        graph.lint()
            finally:
                _log.debug("%s took %.1f ms", each.__name__, (time.perf_counter() - start) * 1e3)
                if dump:
                    dump.graph(each.__name__, _code(context))
    except Exception:
        if dump:
            dump.write("error.txt", traceback.format_exc())
        raise
    finally:
        if dump:
            dump.report(context.report())
    if context.found:
        _log.info("%s", context.report())


def _attempt(each: Pass, context: Context) -> str | None:
    """Run a pass. If it changes the program's meaning, undo it and return how."""
    before = Snapshot(context)
    each(context)
    try:
        verifier.verify(context, before, retypes=each.__name__ == apply_policy.__name__)
    except verifier.Violation as violation:
        before.restore()
        return str(violation)
    return None


def _checked(each: Pass, context: Context) -> None:
    """Run a pass on every site where the verifier accepts its work."""
    if each in _UNCHECKED or not context.view.faithful or not context.found:
        each(context)
    elif _attempt(each, context):
        for found in context.found:
            context.only = found
            reason = _attempt(each, context)
            if reason and found.lowered:
                found.site.notes.append(f"{each.__name__} was not done: {reason}")
            elif reason:
                found.site.skip(f"under the policy, {reason}")
                context.warnings.append(f"{found.site.weight} is not under the policy: {reason}")
        context.only = None


def _code(context: Context) -> str:
    return "\n".join(graph.python_code("self", verbose=True).src for graph in context.graphs)
