"""`fxprecision/logprob_gap` in the log of a GRPO or RLOO trainer.

It is the largest difference between a token's log-prob in the sampler and in the trainer, on the
rollout's weights. Both are taken from passes that TRL makes anyway.
"""

import contextlib
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fxprecision._torch import nn_modules
from fxprecision.aliases import Function, GRPOTrainer, PreTrainedModel
from fxprecision.engines.trainers.rollouts import LOSS, ROLLOUT, Adapters, adapters_of
from fxprecision.errors import warn
from fxprecision.kernels import whole_rows
from fxprecision.patching import replaced, wrapped

METRIC = "fxprecision/logprob_gap"
_TURN, _SCORE = "_generate_single_turn", "_get_per_token_logps_and_entropies"
_SAMPLED = "fxprecision_sampled"  # in a batch, so that TRL shuffles and splits it with the rest


Batch = dict[str, Tensor]


class Turn(NamedTuple):
    prompt: list[int]
    completion: list[int]
    log_probs: list[float | None]


def can_be_logged(trainer: GRPOTrainer) -> bool:
    return all(hasattr(trainer, name) for name in (ROLLOUT, _TURN, _SCORE, "_metrics"))


class _Listener:
    """The last logits processor of `generate`. A step's token shows in the next step's ids."""

    def __init__(self) -> None:
        self.chosen: list[Tensor] = []
        self.last: Tensor | None = None  # [rows, vocabulary]

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        self.choose(input_ids[:, -1:])
        self.last = whole_rows.log_softmax(scores, torch.float32)
        return scores

    def choose(self, tokens: Tensor) -> None:
        if self.last is not None and len(tokens) == len(self.last):
            self.chosen.append(self.last.gather(1, tokens.to(self.last.device)))


class Gap:
    """Listens to one trainer. `causes` is asked for an explanation, if the gap should be 0."""

    def __init__(
        self, trainer: GRPOTrainer, causes: Callable[[], str] | None, patches: contextlib.ExitStack
    ) -> None:
        self._trainer, self._causes = trainer, causes
        self._turns: list[Turn] = []
        self._scored: list[Tensor] = []  # by the policy model, in the running rollout or loss
        self._adapters: Adapters = None
        self._of_rollout = {"train": math.nan, "eval": math.nan}
        own: dict[str, Function]
        own = {ROLLOUT: self._rollout, LOSS: self._loss, _TURN: self._turn, _SCORE: self._score}
        for name, around in own.items():
            patches.enter_context(wrapped(trainer, name, around))

    def _model(self) -> PreTrainedModel:
        return nn_modules.uncompiled(self._trainer.model)

    def _rollout(self, method: Function, *args: object, **kwargs: object) -> Batch:
        self._turns, self._scored, self._adapters = [], [], adapters_of(self._model())
        batch = method(*args, **kwargs)
        sampled = batch.get("sampling_per_token_logps")
        sampled = _laid_out(self._turns, batch) if sampled is None else sampled
        self._of_rollout[self._mode()] = math.nan
        if self._scored:  # TRL scores a rollout now unless all its losses see the same weights
            self._note(sampled, batch)
            return batch
        return {**batch, _SAMPLED: sampled}

    def _loss(
        self, method: Function, model: nn.Module, inputs: Batch, *args: object, **kwargs: object
    ) -> Tensor:
        self._scored, self._adapters = [], adapters_of(self._model())
        result = method(model, inputs, *args, **kwargs)
        if _SAMPLED in inputs and self._scored:
            self._note(inputs[_SAMPLED], inputs)
        logged = self._trainer._metrics[self._mode()][METRIC]  # TRL logs the mean of this list
        logged[:] = [_largest(*logged, self._of_rollout[self._mode()])]
        return result

    def _score(
        self, method: Function, model: nn.Module, *args: object, **kwargs: object
    ) -> tuple[Tensor, ...]:
        result = method(model, *args, **kwargs)
        if model is not self._trainer.ref_model and adapters_of(self._model()) == self._adapters:
            self._scored = self._scored or [result[0].detach()]
        return result

    def _turn(
        self, method: Function, prompts: list[list[int]], *args: object, **kwargs: object
    ) -> Any:
        trainer, model, listener = self._trainer, self._model(), _Listener()
        inner = nn_modules.without_peft(model)

        def processors(build: Function, *given: object, **named: object) -> list[Function]:
            return type(own := build(*given, **named))([*own, listener])

        with contextlib.ExitStack() as stack:
            if (engine := getattr(trainer, "vllm_generation", None)) is not None:
                stack.enter_context(replaced(engine, "logprobs", engine.logprobs or 0))
                stack.enter_context(wrapped(engine, "generate", self._from_vllm))
            elif getattr(trainer, "use_transformers_continuous_batching", False):
                batching = trainer.continuous_batching_config
                stack.enter_context(replaced(batching, "return_logprobs", True))
                stack.enter_context(wrapped(inner, "generate_batch", self._from_batches))
            else:
                stack.enter_context(wrapped(inner, "_get_logits_processor", processors))
            result = method(prompts, *args, **kwargs)
        completions = result[0] if isinstance(result, tuple) else result
        listener.choose(torch.tensor([each[-1:] or [0] for each in completions]))
        if listener.chosen:
            rows = torch.cat(listener.chosen, 1).tolist()
            self._turns += map(Turn, prompts, completions, rows)
        return result

    def _from_vllm(self, method: Function, *args: object, **kwargs: object) -> Any:
        result = method(*args, **kwargs)
        chosen = [[best[0] for best in row] for row in result[2] or ()]
        self._turns += map(Turn, result[0], result[1], chosen)
        return result

    def _from_batches(self, method: Function, *args: object, **kwargs: object) -> Any:
        result = method(*args, **kwargs)
        self._turns += [Turn(r.prompt_ids, r.generated_tokens, r.logprobs) for r in result.values()]
        return result

    def _mode(self) -> str:
        return "train" if self._trainer.model.training else "eval"

    def _note(self, sampled: Tensor, batch: Batch) -> None:
        scored, mode = self._scored[0], self._mode()
        sampled = sampled[:, : scored.shape[1]]
        counts = (batch["completion_mask"] * batch.get("tool_mask", 1) != 0) & ~sampled.isnan()
        gaps = (scored - sampled).abs().nan_to_num(math.inf).masked_fill(~counts, -1)
        gap = float(self._trainer.accelerator.gather(gaps.amax()[None]).max())
        self._of_rollout[mode] = _largest(self._of_rollout[mode], gap if gap >= 0 else math.nan)
        if gap > 0 and self._causes is not None:
            why, self._causes = self._causes(), None
            warn(f"the sampler's and the loss's log-probs differ by {gap:.1e}: {why}")


def _largest(*values: float) -> float:
    return max((value for value in values if not math.isnan(value)), default=math.nan)


def _laid_out(turns: list[Turn], batch: Batch) -> Tensor:
    """Return the sampler's log-probs as [rows, completion length], and NaN where it gave none."""
    completions = batch["completion_ids"]
    masks = batch["prompt_mask"].cpu() != 0
    prompts = [ids[masks[row]].tolist() for row, ids in enumerate(batch["prompt_ids"].cpu())]
    rows = [prompt + ids for prompt, ids in zip(prompts, completions.tolist(), strict=True)]
    found = torch.full(completions.shape, math.nan, device="cpu")
    for place, turn in enumerate(turns):  # with tools, a row has several
        tokens = turn.prompt + turn.completion
        for i in itertools.chain([place % len(rows)], range(len(rows))):
            if rows[i][: len(tokens)] == tokens and (at := len(turn.prompt) - len(prompts[i])) >= 0:
                given = turn.log_probs[: len(turn.completion)]
                values = [math.nan if value is None else value for value in given]
                found[i, at : at + len(values)] = torch.tensor(values, device="cpu")
                break
    return found.to(completions.device)
