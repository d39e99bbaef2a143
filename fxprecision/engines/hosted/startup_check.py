"""Proving at start-up that a hosted model gives an engine the bits that it gives a trainer."""

import warnings

import torch
from torch import Tensor

from fxprecision.binding import applying
from fxprecision.body import rotary
from fxprecision.engines.hosted.model import Hosted
from fxprecision.engines.hosted.pages import Pages, Request
from fxprecision.engines.model_setup import setup_of
from fxprecision.errors import CoverageError, PrecisionWarning, first_line
from fxprecision.policy.model import Policy
from fxprecision.report.bound import bindings_in
from fxprecision.report.tables import Report

# The new tokens of two sequences in each step, and the blocks of each sequence.
_STEPS, _TABLE, _BLOCK = ((9, 2), (1, 5), (1, 1)), [[5, 1, 3], [4, 2, 0]], 4


def bind(hosted: Hosted, policy: Policy, longest: int) -> Report:
    """Apply a policy to the loaded model, for sequences of up to `longest` tokens.

    The report's notes have all that `apply` warns of, and the setup that a trainer must share.

    Raises:
        CoverageError: Unless the model gives an engine the bits that it gives a trainer.
    """
    if names := hosted.weights.left_out():  # an engine looks only for missing parameters
        raise CoverageError(f"the checkpoint lacks {name}" for name in names[:8])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", PrecisionWarning)
        report = applying.apply(hosted.model, policy=policy).report
    assert report.body is not None
    findings = [*map(str, report.body.findings), *_unseen_by_a_trial(hosted.model, longest)]
    if findings := findings or _disagreements(hosted):
        raise CoverageError(findings)
    said = [str(each.message).removeprefix("fxprecision: ") for each in caught]
    # `longest` is within a rotary embedding's limit, and the engine's log-probs are ours.
    said = [line for line in said if rotary.RESCALES not in line and applying.ODD not in line]
    report.notes += [note for note in dict.fromkeys(said) if note not in report.notes]
    report.notes.append(f"these are the bits of a trainer with {setup_of(hosted.model)}")
    hosted.weights.strict = True
    return report


def _unseen_by_a_trial(model: torch.nn.Module, longest: int) -> list[str]:
    """Return what breaks the promise although a few tokens may well agree."""
    parts = [binding.body for _, binding in bindings_in(model) if binding.body is not None]
    left_out = [part.path or "the model" for part in parts if part.kernel is None]
    return [f"the rule for the body leaves out {path}" for path in left_out[:1]] + [
        f"{part.path} is not invariant beyond {part.longest} tokens: {rotary.RESCALES}; set the "
        f"engine's max_model_len to {part.longest} or less"
        for part in parts
        if part.longest is not None and longest > part.longest
    ]


@torch.no_grad()
def _disagreements(hosted: Hosted) -> list[str]:
    """Compare two sequences that are served together, in steps, with a lone pass over each."""
    model, lengths = hosted.model, [sum(each) for each in zip(*_STEPS, strict=True)]
    ids = torch.arange(1, sum(lengths) + 1, device=model.device) * 7 % model.config.vocab_size
    sequences = ids.split(lengths)
    try:
        served = _served(hosted, sequences)
    except Exception as error:  # the model's own code, on a cache that it was never promised
        return [f"the model cannot run on a paged cache ({first_line(error)})"]
    alone = [model(input_ids=each[None], use_cache=False).logits[0] for each in sequences]
    same = all(map(torch.equal, served, alone))
    return [] if same else ["its logits in a served batch are not those of a trainer's pass"]


def _served(hosted: Hosted, sequences: tuple[Tensor, ...]) -> list[Tensor]:
    """Return each sequence's logits, from `_STEPS` on pages that begin as NaN."""
    table, dtype = torch.tensor(_TABLE, device=hosted.model.device), hosted.model.config.dtype
    slots = (table[..., None] * _BLOCK + torch.arange(_BLOCK, device=table.device)).flatten(1)
    blocks = [
        kept and table.new_full((table.numel(), _BLOCK, *kept.shape()), torch.nan, dtype=dtype)
        for kept in hosted.layers
    ]
    found: list[list[Tensor]] = [[], []]
    for step in _STEPS:
        done = [sum(map(len, each)) for each in found]
        requests = [Request(done[row], step[row], sum(step[:row]), row) for row in (0, 1)]
        ids, written = (
            torch.cat([rows[r.row][r.cached : r.cached + r.new] for r in requests])
            for rows in (sequences, slots)
        )
        pages = [None if each is None else Pages(each, table, written) for each in blocks]
        logits = hosted.logits(hosted.hidden_states(ids, requests, pages))
        for parts, part in zip(found, logits.split(list(step)), strict=True):
            parts.append(part)
    return [torch.cat(parts) for parts in found]
