"""Binding and compiling a hosted model, and proving that it has a trainer's bits."""

import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from fxprecision._torch import compilation
from fxprecision.aliases import Function
from fxprecision.binding import applying
from fxprecision.binding.plan import ranks
from fxprecision.binding.runtime import positions
from fxprecision.body import rotary
from fxprecision.engines.hosted.caches import States, in_rows
from fxprecision.engines.hosted.model import Hosted
from fxprecision.engines.model_setup import round_as_the_trainer, setup_of
from fxprecision.errors import CoverageError, PrecisionWarning, first_line
from fxprecision.kernels.body import choice
from fxprecision.kernels.body.pages import Pages, scattered
from fxprecision.policy.model import Policy
from fxprecision.report.bound import bindings_in
from fxprecision.report.tables import Report
from fxprecision.tracing.rounded import is_mixed_precision

_STEPS = (9, 2), (1, 5), (1, 1), (0, 1)  # the new tokens of two sequences in each
_TRACED = 509  # tokens, for which Inductor tunes its code; Dynamo would tie 512 to a layer's width


def bind(hosted: Hosted, policy: Policy, longest: int, most_tokens: int = 0) -> Report:
    """Apply a policy to the loaded model, for up to `longest` tokens, and `most_tokens` in a step.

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
    if is_mixed_precision():
        round_as_the_trainer(hosted.model)  # `apply` may have restored a selection bias
        report.notes.append("every parameter is rounded, as a trainer's mixed precision has it")
    if findings := [
        *map(str, report.body.findings),
        *_unseen_by_a_trial(hosted, longest, most_tokens),
    ]:
        raise CoverageError(findings)
    try:
        with torch.no_grad():
            hosted.survey()
        check(hosted)
    except CoverageError:
        raise
    except Exception as error:  # the model's own code, on a batch that it was never promised
        raise CoverageError(
            f"the model cannot run on a flat batch ({first_line(error)})"
        ) from error
    said = [str(each.message).removeprefix("fxprecision: ") for each in caught]
    # `longest` is within a rotary embedding's limit, and the engine's log-probs are ours.
    said = [line for line in said if rotary.RESCALES not in line and applying.ODD not in line]
    report.notes += [note for note in dict.fromkeys(said) if note not in report.notes]
    report.notes.append(f"these are the bits of a trainer with {setup_of(hosted.model)}")
    hosted.weights.strict = True
    return report


def _unseen_by_a_trial(hosted: Hosted, longest: int, most_tokens: int) -> list[str]:
    """Return what breaks the promise although a few tokens may well agree."""
    parts = [binding.body for _, binding in bindings_in(hosted.model) if binding.body is not None]
    left_out = [part.path or "the model" for part in parts if part.kernel is None]
    found = [f"the rule for the body leaves out {path}" for path in left_out[:1]] + [
        f"{part.path} is not invariant beyond {part.longest} tokens: {rotary.RESCALES}; set the "
        f"engine's max_model_len to {part.longest} or less"
        for part in parts
        if part.longest is not None and longest > part.longest
    ]
    more = f"{type(hosted.model).__name__} keeps more than keys, values and recurrent states"
    if kinds := hosted.windows.keys() - positions.KINDS:
        found.append(f"{more}, in its {min(kinds)}")
    elif (where := parts[0].record.mixes_packed) and any(part.positions for part in parts):
        found.append(f"{more}: one sequence reaches the next, at {where}")
    config = hosted.decoder.config
    if getattr(config, "attn_temperature_tuning", False):
        if max(longest, most_tokens) >= config.floor_scale:
            found.append(
                "attn_temperature_tuning follows a token's place in the batch; set max_model_len "
                f"and the tokens of a step below {config.floor_scale}"
            )
    return found


class Slow(NamedTuple):
    """Why no CUDA graph can hold a whole step, and whether the parts between attention fit one."""

    why: str
    in_pieces: bool = False


def speed_up(hosted: Hosted, tokens: int, compiles: bool = True) -> Slow | None:
    """Compile the layers for steps of up to so many tokens, and say what falls short."""
    if compiles and (why := compile_layers(hosted, min(tokens, _TRACED))):
        return Slow(f"the layers run eagerly, with no CUDA graphs, since Dynamo stops: {why}")
    if choice.kernels_for(hosted.kernel, hosted.model.device).name == choice.REFERENCE.name:
        return Slow("there are no CUDA graphs, since the body's kernels are the float64 ones")
    if any(layer.own for layer in hosted.layers.attention):
        return Slow("eager attention copies its keys out of their pages, outside any graph", True)
    return None


@torch.inference_mode()
def compile_layers(hosted: Hosted, tokens: int) -> str | None:
    """Compile for steps of about so many tokens, and check the result.

    Returns:
        Why the layers stay eager, if they do. Such code reads values on the host, so no CUDA graph
        can hold it either.
    """
    hosted.compile()
    try:
        hosted.hidden_states(ids := hosted.zeros(max(2, tokens)), ids, Served(hosted, []))
    except compilation.Untraceable as error:
        hosted.compile(False)
        return first_line(error)
    check(hosted)
    return None


@torch.inference_mode()
def check(hosted: Hosted) -> None:
    """Compare two sequences that are served together, in steps, with a lone pass over each."""
    model, lengths = hosted.model, [sum(each) for each in zip(*_STEPS, strict=True)]
    ids = torch.arange(1, sum(lengths) + 1, device=model.device) * 7
    sequences = list((ids % hosted.decoder.config.vocab_size).split(lengths))
    engine = Served(hosted, sequences)
    steps = [engine.step(dict(enumerate(counts))) for counts in _STEPS]
    alone = [model(input_ids=each[None], use_cache=False).logits[0] for each in sequences]
    same = all(map(torch.equal, map(torch.cat, zip(*steps, strict=True)), alone))
    if not all(ranks.from_all(model, same).values()):
        raise CoverageError("its logits in a served batch are not those of a trainer's pass")


class Served:
    """The least that an engine is: caches for a few sequences, which begin as NaN."""

    def __init__(self, hosted: Hosted, sequences: list[Tensor], page: int = 4) -> None:
        self._hosted, self._sequences, self._page = hosted, sequences, page
        self.done, self._pages, self._pools = [0] * len(sequences), [], []
        like, counts = hosted.zeros(0), [len(each) for each in sequences]
        for layer in hosted.layers.attention if sequences else ():
            shapes = [(layer.heads, layer.key_width), (layer.heads, layer.value_width)]
            self._pages.append(scattered(like.to(layer.dtype), shapes, counts, page))
        for states in hosted.layers.recurrent() if sequences else ():
            sizes = [((len(counts) + 1, *each.shape), each.dtype) for each in states]
            self._pools.append(tuple(like.new_full(n, torch.nan, dtype=of) for n, of in sizes))

    def step(self, counts: dict[int, int]) -> list[Tensor]:
        """Run so many more tokens of each sequence, and return their logits."""
        like = self._hosted.zeros(0)
        spans = [(row, self.done[row], self.done[row] + new) for row, new in counts.items()]
        ids = torch.cat([self._sequences[row][first:stop] for row, first, stop in spans])
        self._places = like.new_tensor([at for _, *span in spans for at in range(*span)])
        self._owners = like.new_tensor([row for row, *span in spans for _ in range(*span)])
        self._order, lengths = list(counts), [stop for *_, stop in spans]
        self._starts = like.new_tensor([0, *counts.values()]).cumsum(0).int()
        self._sizes = max(lengths), max(counts.values()) == 1
        slots = like.new_tensor(self._order) + 1
        self._rows = in_rows(self._starts.tolist(), self._starts, like.new_tensor(lengths), slots)
        for row, _, stop in spans:
            self.done[row] = stop
        logits = self._hosted.logits(self._hosted.hidden_states(ids, self._places, self))
        return list(logits.split(list(counts.values())))

    def pages(self, layer: int) -> Pages | None:
        if not self._pages:
            return None
        (keys, values, table), at = self._pages[layer], self._places
        slots = table[self._owners, at // self._page] * self._page + at % self._page
        return Pages(keys, values, table[self._order], slots, self._starts, *self._sizes)

    def states(self, layer: int) -> States | None:
        return States(self._pools[layer], self._rows) if self._pools else None

    def outside_graphs(self, function: Function, *tensors: Tensor) -> None:
        function(*tensors)
