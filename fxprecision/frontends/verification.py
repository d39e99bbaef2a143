"""`verify`: checking from outside the backend that the policy really ran."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from torch import nn

from fxprecision import backend, torch_private
from fxprecision.binding import wrapper
from fxprecision.errors import CoverageError, suggest
from fxprecision.frontends import recording
from fxprecision.ir.spec import decode
from fxprecision.ops import witness
from fxprecision.passes.context import Context, Found
from fxprecision.policy.model import PolicySource, any_match, resolve
from fxprecision.report.tables import Report
from fxprecision.semantics import selection_bias


def verify(
    model: nn.Module,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    policy: "PolicySource | None" = None,
) -> Report:
    """Run the model as it is set up, and raise `CoverageError` wherever the policy does not hold.

    Without `policy`, the one that is bound or was compiled with is checked. Call this in the grad
    mode and with the shapes of real use: each can select another compiled graph, or none.
    """
    loaded = None if policy is None else resolve(policy)
    inputs = recording.example_inputs(model, args, kwargs)
    inner = torch_private.uncompiled(model)
    with recording.rehearsal(inner, inputs) as (own_args, own_kwargs), witness.watch() as seen:
        model(*own_args, **own_kwargs)
    ran = {decode(sighting.spec).policy for sighting in seen}
    known = [wrapper.policy_of(inner), backend.compiled_with.get(inner)]
    known[1:1] = [p for p in backend.policies.values() if p.fingerprint in ran]
    loaded = loaded or next((p for p in known if p is not None), None) or resolve(None)
    context = recording.survey(inner, inputs, loaded)
    findings = [
        *_not_run(context, seen, inner),
        *unmatched_rules(context),
        *rounded_biases(context),
    ]
    if findings:
        raise CoverageError(dict.fromkeys(findings))
    return context.report()


def unmatched_rules(context: Context) -> list[str]:
    """Name each rule whose `targets` match no site."""
    findings = []
    for rule in context.policy.rules:
        paths = [found.site.module for found in context.found if found.site.role == rule.role]
        if rule.targets and not any(any_match(rule.targets, path) for path in paths):
            hint = suggest(rule.targets[0], paths) if paths else f"the model has no {rule.role}"
            findings.append(
                f"{rule.where}: targets {list(rule.targets)} match no {rule.role}; {hint}"
            )
    return findings


def rounded_biases(context: Context) -> list[str]:
    complaints = [
        selection_bias.complaint(found.site.selection_bias or "", bias, found.rule)
        for found in context.found
        if found.rule and (bias := context.stored(found.bias_leaf)) is not None
    ]
    return [complaint for complaint in complaints if complaint]


def _not_run(context: Context, seen: list[witness.Sighting], model: nn.Module) -> list[str]:
    """Pair each call of a matched site with a call of one of our ops.

    The weight's address identifies it. A weight made for the call (gathered by FSDP, or computed)
    has none that lasts, and pairs with an unclaimed call of its role and shape.
    """
    fingerprint = context.policy.fingerprint
    stored = {
        torch_private.local_shard(p).data_ptr() for p in (*model.parameters(), *model.buffers())
    }
    calls: Counter[Any] = Counter()
    others = {}
    for address, shape, text in seen:
        spec = decode(text)
        key = address if address in stored else (spec.role, shape[1])
        if spec.policy == fingerprint:
            calls[key] += 1
        elif spec.policy:
            others[key] = spec.policy
    bound = {site.name for site in wrapper.sites_in(model) if site.policy == context.policy}
    findings = []
    for found in context.found:
        site, keys = found.site, _keys(context, found)
        if found.rule is None:
            continue
        if paired := next((key for key in keys if calls[key] > 0), None):
            calls[paired] -= 1
        elif found.obstacle:
            findings.append(f"{site.weight} is skipped: {found.obstacle}")
        elif other := next((others[key] for key in keys if key in others), None):
            findings.append(f"{site.weight} ran under the policy {other}, not under {fingerprint}")
        elif not (site.weight in bound and _may_replay(context, found)):
            findings.append(
                f"{site.weight} did not run under the policy: it ran eagerly, under another "
                "backend or split by a graph break. fxprecision.apply covers these"
            )
    return findings


def _keys(context: Context, found: Found) -> list[Any]:
    weight = context.stored(found.leaf)
    address = [] if weight is None else [torch_private.local_shard(weight).data_ptr()]
    return [*address, (found.site.role, found.site.shape[1])]


def _may_replay(context: Context, found: Found) -> bool:
    """Another backend's CUDA graph hides our ops, but it was captured through the binding."""
    weight = context.stored(found.leaf)
    return weight is not None and weight.is_cuda
