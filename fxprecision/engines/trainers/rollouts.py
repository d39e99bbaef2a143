"""Routing replay in TRL's GRPO and RLOO trainers.

Between a rollout and its updates TRL pads, shuffles, splits and buffers the sequences. So ids are
not carried along: each pass finds its rows among the rollout's sequences, by their tokens. A
token's experts follow from the tokens before it, which makes that exact.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fxprecision._torch import nn_modules
from fxprecision.aliases import Args, Function, GRPOTrainer, Kwargs, PreTrainedModel
from fxprecision.errors import warn
from fxprecision.patching import replaced
from fxprecision.replay.routing import record_routing, replay_routing
from fxprecision.replay.state import routers_of

ROLLOUT, LOSS = "_generate_and_score_completions", "compute_loss"
_ELSEWHERE = ("use_vllm", "use_transformers_paged", "use_transformers_continuous_batching")


Adapters = tuple[bool, list[str]] | None  # whether peft's are off, and the active ones


class Sampled(NamedTuple):
    """One sequence without its padding, on the CPU."""

    tokens: Tensor  # [tokens]
    ids: Tensor  # [tokens - 1, routers, top_k]


def check(trainer: GRPOTrainer) -> None:
    """Raise unless this trainer samples with its own model's `generate`."""
    name = type(trainer).__name__
    if not hasattr(trainer, ROLLOUT):
        raise ValueError(f"replay=True is for TRL's GRPO and RLOO trainers; {name} has no rollouts")
    options = [option for option in _ELSEWHERE if getattr(trainer.args, option, False)]
    options += ["rollout_func"] * (getattr(trainer, "rollout_func", None) is not None)
    if options:
        raise ValueError(
            f"replay=True records the model's own generate(), which {options[0]} replaces; hand "
            "the engine's ids to replay_routing instead"
        )


def adapters_of(model: nn.Module) -> Adapters:
    """Return the state of peft's adapters, which TRL changes for the reference model's pass."""
    layers: Any = (m for m in model.modules() if hasattr(type(m), "disable_adapters"))
    states = (
        (m.disable_adapters, list(m.active_adapters))
        for m in layers
        if not callable(m.disable_adapters)
    )
    return next(states, None)


class Rollouts:
    """Records one trainer's rollouts and replays them, until `patches` is closed."""

    def __init__(self, trainer: GRPOTrainer, patches: contextlib.ExitStack) -> None:
        self._trainer, self._generating, self._adapters = trainer, False, None
        routers_of(self._model())  # it raises if there is nothing to replay
        # An evaluation may come between a rollout and its last update, so each mode keeps its own.
        self._sampled: dict[bool, list[Sampled]] = {True: [], False: []}
        for name, around in ((ROLLOUT, self._rollout), (LOSS, self._replaying)):
            patches.enter_context(replaced(trainer, name, around()(getattr(trainer, name))))

    def _model(self) -> PreTrainedModel:
        return nn_modules.uncompiled(self._trainer.model)

    @contextlib.contextmanager
    def _rollout(self) -> Iterator[None]:
        model = self._model()
        self._sampled[model.training] = sampled = list[Sampled]()
        generate = functools.partial(self._generate, model.generate, sampled)
        with replaced(model, "generate", generate), self._replaying():
            yield

    def _generate(self, generate: Function, sampled: list[Sampled], **inputs: Tensor) -> Any:
        self._generating = True
        try:
            with record_routing(self._model()) as routing:
                output = generate(**inputs)
        finally:
            self._generating = False
        sequences, ids = (
            (output if isinstance(output, Tensor) else output.sequences).cpu(),
            routing.ids.cpu(),
        )
        real = torch.ones_like(sequences, dtype=torch.bool)
        if (mask := inputs.get("attention_mask")) is not None:
            real[:, : mask.shape[1]] = mask.cpu() != 0
        for tokens, own, kept in zip(sequences, ids, real, strict=True):
            sampled.append(Sampled(tokens[kept], own[: len(tokens) - 1][kept[:-1]].int()))
        return output

    @contextlib.contextmanager
    def _replaying(self) -> Iterator[None]:
        """Replay each pass of the layers, which TRL also calls without the model around them."""
        model, blocks = self._model(), contextlib.ExitStack()
        layers = nn_modules.without_peft(model).base_model
        sampled, adapters = self._sampled[model.training], adapters_of(model)

        @torch.compiler.disable
        def before(module: nn.Module, args: Args, kwargs: Kwargs) -> None:
            if not self._generating and adapters_of(model) == adapters:
                tokens = args[0] if args else kwargs.get("input_ids")
                if tokens is None:
                    raise ValueError("replay=True needs the trainer to pass input_ids to its model")
                mask = kwargs.get("attention_mask")
                mask = torch.ones_like(tokens) if mask is None else mask
                ids = _ids_for(sampled, tokens.cpu(), mask.cpu() != 0).to(tokens.device)
                blocks.enter_context(replay_routing(model, ids))

        @torch.compiler.disable
        def after(*_: object) -> None:
            blocks.close()

        first = layers.register_forward_pre_hook(before, with_kwargs=True)
        with blocks, first, layers.register_forward_hook(after):
            yield


def _ids_for(sampled: list[Sampled], tokens: Tensor, real: Tensor) -> Tensor:
    """Return [rows, tokens, routers, top_k] for padded rows, each of which begins some sequence."""
    if not sampled:
        raise ValueError("replay=True has seen no rollout, so it has no experts for this pass")
    pad = functools.partial(nn.utils.rnn.pad_sequence, batch_first=True)
    rows = [row[kept] for row, kept in zip(tokens, real, strict=True)]
    known = pad([each.tokens for each in sampled], padding_value=-1)
    ids = torch.full((*tokens.shape, *sampled[0].ids.shape[1:]), -1, device="cpu")
    for own, row, kept in zip(ids, rows, real, strict=True):
        width = min(len(row), known.shape[1])
        shared = (known[:, :width] == row[:width]).cumprod(1).sum(1)
        # With tools a sequence takes several turns, and each token was sampled in the first
        # that holds it. Among the sequences that begin the row, that one is written last.
        begins = [i for i, each in enumerate(sampled) if shared[i] == len(each.tokens)]
        places = kept.nonzero()[:, 0]
        for i in (int(shared.argmax()), *begins[::-1]):
            found = sampled[i].ids[: shared[i]]
            own[places[: len(found)]] = found.long()
        if shared.max() < len(row) - 1:
            warn("some tokens are in no rollout, and choose their own experts")
    return ids
