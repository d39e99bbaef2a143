"""Routing replay in TRL's GRPO and RLOO trainers.

Between a rollout and its updates TRL pads, shuffles, splits and buffers the sequences. So ids are
not carried along: each pass finds its rows among the rollout's sequences, by their tokens. A
token's experts follow from the tokens before it, which makes that exact.

The ids come from `generate`, or from vLLM. A vLLM that has the trainer's bits need not send them:
the pass in which TRL scores the rollout chooses the very same.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fxprecision._torch import nn_modules
from fxprecision.aliases import Args, Function, GRPOTrainer, Kwargs, PreTrainedModel
from fxprecision.engines.trainers.vllm_sampler import Served, routed_experts
from fxprecision.errors import warn
from fxprecision.patching import replaced
from fxprecision.replay.routing import record_routing, replay_routing
from fxprecision.replay.state import routers_of

ROLLOUT, LOSS = "_generate_and_score_completions", "compute_loss"
_ELSEWHERE = ("use_transformers_paged", "use_transformers_continuous_batching")


Adapters = tuple[bool, list[str]] | None  # whether peft's are off, and the active ones


class Sampled(NamedTuple):
    """One sequence without its padding, on the CPU."""

    tokens: Tensor  # [tokens]
    ids: Tensor  # [tokens - 1, routers, top_k]


def check(trainer: GRPOTrainer, served: Served | None, same_bits: bool) -> None:
    """Raise unless the experts of this trainer's rollouts can be known."""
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
    if getattr(trainer.args, "use_vllm", False) and not (served and (served.routes or same_bits)):
        raise ValueError(
            "with use_vllm, replay=True needs vLLM's experts. Start a server with "
            "--enable-return-routed-experts, or set FXPRECISION_ROUTED_EXPERTS=1 before the "
            "trainer is made"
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

    def __init__(
        self, trainer: GRPOTrainer, served: Served | None, patches: contextlib.ExitStack
    ) -> None:
        self._scores = served is not None and not served.routes  # as the source of the ids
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
        source: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        if not getattr(self._trainer.args, "use_vllm", False):
            generate = functools.partial(self._generate, model.generate, sampled)
            source = replaced(model, "generate", generate)
        elif not self._scores:
            source = routed_experts(self._trainer, sampled, Sampled)
        with source, self._replaying(records=self._scores):
            yield

    def _generate(self, generate: Function, sampled: list[Sampled], **inputs: Tensor) -> Any:
        self._generating = True
        try:
            with record_routing(self._model()) as routing:
                output = generate(**inputs)
        finally:
            self._generating = False
        sequences = output if isinstance(output, Tensor) else output.sequences
        sampled += _in_rows(sequences, inputs.get("attention_mask"), routing.ids)
        return output

    @contextlib.contextmanager
    def _replaying(self, records: bool = False) -> Iterator[None]:
        """Replay each pass of the layers, which TRL also calls without the model around them."""
        model, blocks = self._model(), contextlib.ExitStack()
        layers = nn_modules.without_peft(model).base_model
        sampled, adapters = self._sampled[model.training], adapters_of(model)

        @contextlib.contextmanager
        def recording(tokens: Tensor, mask: Tensor) -> Iterator[None]:
            with record_routing(model) as routing:
                yield
            sampled.extend(_in_rows(tokens, mask, routing.ids))

        @torch.compiler.disable
        def before(module: nn.Module, args: Args, kwargs: Kwargs) -> None:
            if not self._generating and adapters_of(model) == adapters:
                tokens = args[0] if args else kwargs.get("input_ids")
                if tokens is None:
                    raise ValueError("replay=True needs the trainer to pass input_ids to its model")
                mask = kwargs.get("attention_mask")
                mask = torch.ones_like(tokens) if mask is None else mask
                if records:
                    blocks.enter_context(recording(tokens, mask))
                elif sampled or not self._scores:  # TRL scores no rollout whose weights stay
                    ids = _ids_for(sampled, tokens.cpu(), mask.cpu() != 0).to(tokens.device)
                    blocks.enter_context(replay_routing(model, ids))

        @torch.compiler.disable
        def after(*_: object) -> None:
            blocks.close()

        first = layers.register_forward_pre_hook(before, with_kwargs=True)
        with blocks, first, layers.register_forward_hook(after):
            yield


def _in_rows(sequences: Tensor, mask: Tensor | None, ids: Tensor) -> list[Sampled]:
    """Take the padding out of `sequences` [rows, tokens]. The `mask` may cover only their start."""
    sequences, real = sequences.cpu(), torch.ones_like(sequences, dtype=torch.bool, device="cpu")
    if mask is not None:
        real[:, : mask.shape[1]] = mask.cpu() != 0
    return [
        Sampled(tokens[kept], own[kept.nonzero()[:-1, 0]].int())
        for tokens, own, kept in zip(sequences, ids.cpu(), real, strict=True)
    ]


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
