"""`gap`: how far cached decoding, as a sampler runs it, lies from a trainer's one forward pass."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from fxprecision._torch import nn_modules
from fxprecision.aliases import Json, PreTrainedModel
from fxprecision.audit import comparison, whole_model
from fxprecision.audit.comparison import ENOUGH, percent
from fxprecision.audit.loading import Batch
from fxprecision.audit.measurement import UNCHANGED
from fxprecision.audit.metrics import Figures, LogitErrors, Rate, Share, Table, shown
from fxprecision.binding.plan import placement, ranks
from fxprecision.binding.plan.invariance_check import cache_argument
from fxprecision.binding.runtime.wrapper import Planned
from fxprecision.body import differences
from fxprecision.errors import InputError
from fxprecision.passes import runner
from fxprecision.passes.lower_body import lower_body
from fxprecision.policy.model import Policy
from fxprecision.replay.routing import record_routing, replay_routing
from fxprecision.report.bound import policy_of
from fxprecision.tracing import recording

CLIP = 0.2  # PPO's usual range for the importance ratio
_KL, _TAILS = "{:.1e} [{:.1e}, {:.1e}]", ("min", "p1", "p99", "max")
_TRACED = 24  # tokens; a layer that rounds to 16 bits hides most of its differences


@dataclass
class _Tally:
    logits: LogitErrors = field(default_factory=LogitErrors)
    log_ratios: list[Tensor] = field(default_factory=list)
    kls: list[Tensor] = field(default_factory=list)  # of each token
    any_layer: Rate = field(default_factory=Rate)
    identical: Rate = field(default_factory=Rate)
    cause: Json | None = None
    by_layer: dict[int, Rate] = field(default_factory=lambda: defaultdict(Rate))

    def add(self, trainer: whole_model.Run, sampler: whole_model.Run, labels: Tensor) -> None:
        self.logits.add(trainer.logits, sampler.logits, labels.flatten())
        self.kls.append(self.logits.last_kl.cpu())
        self.identical.add((trainer.logits == sampler.logits).all(-1).flatten())
        ours, theirs = (_log_probs(run.logits, labels) for run in (trainer, sampler))
        self.log_ratios.append((ours - theirs).cpu())
        if trainer.ids is not None and sampler.ids is not None:
            differs = whole_model.other_experts(trainer.ids, sampler.ids)
            self.any_layer.add(differs.any(-1))
            for layer, flags in enumerate(differs.unbind(1)):
                self.by_layer[layer].add(flags)

    def summary(self, unchanged: "_Tally") -> Json:
        kls, gaps = torch.cat(self.kls), torch.cat(self.log_ratios).abs()
        errors, ratios = self.logits.summary(), torch.cat(self.log_ratios).exp()
        tails = ratios.quantile(ratios.new_tensor([0, 0.01, 0.99, 1])).tolist()
        return {
            "log_prob_gap": errors["log_prob_error"] | {"interval": _share(gaps)["interval"]},
            "kl": errors["kl"],
            "kl_interval": _share(kls)["interval"],
            "kl_of_unchanged": _share(kls, torch.cat(unchanged.kls)),
            "identical_logits": self.identical.summary(),
            "first_difference": self.cause,
            "importance_ratio": {
                **dict(zip(_TAILS, tails, strict=True)),
                "clipped": float(((ratios - 1).abs() > CLIP).double().mean()),
            },
            "other_experts": self.any_layer.summary() if self.by_layer else None,
            "other_experts_by_layer": [rate.summary()["rate"] for rate in self.by_layer.values()],
        }


def _share(part: Tensor, whole: Tensor | None = None) -> Json:
    """Return the mean of `part`, or its ratio to that of `whole` on the same tokens."""
    share = Share()
    share.add(part, torch.ones_like(part) if whole is None else whole)
    found = share.summary()
    return found | {"interval": [max(0.0, end) for end in found["interval"]]}


def _log_probs(logits: Tensor, labels: Tensor) -> Tensor:
    rows = zip(logits.flatten(0, 1).split(16), labels.reshape(-1, 1).split(16), strict=True)
    return torch.cat([row.double().log_softmax(-1).gather(1, label)[:, 0] for row, label in rows])


def _ids_and_labels(batch: Batch) -> tuple[Tensor, Tensor]:
    if batch.ids is None:
        raise InputError("gap needs token ids; pass --text, or have the factory return some")
    return batch.ids[:, :-1], batch.ids[:, 1:]


class Gap:
    """Both sides read the same text, so they score the same tokens in the same context."""

    def __init__(
        self, model: PreTrainedModel, policies: dict[str, Policy], step: Callable[[int], object]
    ) -> None:
        self._cache = cache_argument(model)
        if not self._cache or getattr(getattr(model, "config", None), "is_encoder_decoder", False):
            raise InputError("gap needs a decoder-only model with a KV cache")
        self.model, self.policies, self._step = model, policies, step
        self.tokens, self.routers, self.notes = 0, list[str](), list[str]()
        self._tallies: dict[tuple[str, bool], _Tally] = defaultdict(_Tally)
        self._bindings: dict[str, Planned] = {}

    def sampled(self, batch: Batch) -> Iterator[whole_model.Run]:
        """Yield the sampler's side alone, once for each policy."""
        ids, _ = _ids_and_labels(batch)
        for name in self.policies if ids.numel() else ():
            with self._under(name, ids):
                run = self._recorded(lambda: self._decoded(ids))
            yield run

    def add(self, batch: Batch, sampled: Iterator[whole_model.Run] | None = None) -> None:
        """Score a batch on both sides, or against what `sampled` gave in other processes."""
        ids, labels = _ids_and_labels(batch)
        for name in self.policies if ids.numel() else ():
            with self._under(name, ids):
                sampler = next(sampled) if sampled else self._recorded(lambda: self._decoded(ids))
                for replays in (False, True)[: 1 + (sampler.ids is not None)]:
                    with contextlib.ExitStack() as stack:
                        if replays and sampler.ids is not None:
                            stack.enter_context(replay_routing(self.model, sampler.ids))
                        trainer = self._recorded(lambda: self.model(ids, use_cache=False).logits)
                    tally = self._tallies[name, replays]
                    tally.add(trainer, sampler, labels)
                    differs = (trainer.logits != sampler.logits).any(-1).any(0)
                    if not (replays or sampled) and tally.cause is None and differs.any():
                        tally.cause = self._cause(ids, int(differs.int().argmax()))
        self.tokens += labels.numel()

    @contextlib.contextmanager
    def _under(self, name: str, ids: Tensor) -> Iterator[None]:
        with recording.evaluating(self.model), contextlib.ExitStack() as stack:
            planned = self._planned(name, ids)
            stack.enter_context(whole_model.eagerly_under(self.model, planned))
            stack.callback(ranks.turn_back, ranks.turn_weights(self.model, planned))
            yield

    def _cause(self, ids: Tensor, token: int) -> Json | None:
        """Run both sides again, a little beyond the first `token` that differs, and find where."""
        with differences.traced(self.model) as trainer:
            self.model(ids, use_cache=False)
        with differences.traced(self.model) as sampler:
            self._decoded(ids[:, : token + _TRACED], counts=False)
        found = differences.first_difference(sampler, trainer)
        return found and {"module": found.module, "op": found.op, "token": self.tokens + found.call}

    def _planned(self, name: str, ids: Tensor) -> Planned:
        if name not in self._bindings:
            policy, inputs = self.policies[name], ((ids[:, :8],), {"use_cache": False})
            recorder, _ = recording.record(self.model, inputs, policy)
            context = recording.analysed(self.model, recorder, policy)
            self._bindings[name] = placement.plan(self.model, [(recorder, context)])
            runner.run(context, [lower_body])  # for its warnings
            self.notes += [f"Under {name}: {warning}." for warning in context.warnings]
        return self._bindings[name]

    def _recorded(self, logits_of: Callable[[], Tensor]) -> whole_model.Run:
        with contextlib.ExitStack() as stack:
            try:
                routing = stack.enter_context(record_routing(self.model))
            except ValueError as error:
                if (note := f"No replay: {error}.") not in self.notes:
                    self.notes.append(note)
                return whole_model.Run(logits_of(), None)
            self.routers = routing.routers
            return whole_model.Run(logits_of(), routing.ids)

    def _decoded(self, ids: Tensor, counts: bool = True) -> Tensor:
        cache, logits = None, []
        for token in ids.split(1, 1):
            output = self.model(token, use_cache=True, **{self._cache: cache})
            cache = getattr(output, self._cache)
            logits.append(output.logits)
            self._step(len(token) * counts)
        return torch.cat(logits, 1)

    def result(self, model_name: str) -> "GapReport":
        if not self.tokens:
            raise InputError("gap needs at least two tokens of text")
        rows = [
            {"policy": name, "fingerprint": self.policies[name].fingerprint, "replay": replays}
            | tally.summary(self._tallies[UNCHANGED, False])
            for (name, replays), tally in self._tallies.items()
        ]
        head = {"model": model_name, "tokens": self.tokens, "routers": self.routers}
        return GapReport({**head, "rows": rows, "notes": self.notes})


def label(row: Json) -> str:
    return row["policy"] + " + replay" * row["replay"]


class GapReport(Figures):
    """The figures of one measurement. `str()` gives tables and a verdict."""

    def verdict(self) -> str:
        own, best = self.data["rows"][0], min(self.data["rows"], key=lambda row: row["kl"])
        if best["identical_logits"]["rate"] == 1:
            return (
                f"Verdict: with {label(best)}, the KL is 0, and every token has identical logits."
            )
        if best is own:
            return "Verdict: nothing here lowers the KL of the unchanged model."
        found = best["kl_of_unchanged"]
        if self.data["tokens"] < ENOUGH or found["interval"][1] >= 1:
            return "Verdict: the text is too short to tell whether anything here lowers the KL."
        figure = "{:.0%} [{:.0%}, {:.0%}]".format(found["share"], *found["interval"])
        return f"Verdict: with {label(best)}, the KL is {figure} of the unchanged model's."

    def tables(self) -> list[Table]:
        rows = self.data["rows"]
        summary = [
            [
                label(row),
                f"{row['log_prob_gap']['mean']:.1e} / {row['log_prob_gap']['p99']:.1e}",
                _KL.format(row["kl"], *row["kl_interval"]) if row["kl"] else "0",
                percent(row["identical_logits"]["rate"]),
                " / ".join(f"{row['importance_ratio'][tail]:.3f}" for tail in _TAILS),
                percent(row["importance_ratio"]["clipped"]),
                percent(row["other_experts"]["rate"]) if row["other_experts"] else "",
            ]
            for row in rows
        ]
        header = ["policy", "log-prob gap: mean / p99", "KL [95%]", "identical logits"]
        header += ["ratio: min / p1 / p99 / max", f"beyond 1 ± {CLIP}", "other experts"]
        free = [row for row in rows if not row["replay"] and row["other_experts"]]
        layers = [
            [name, *(percent(row["other_experts_by_layer"][i]) for row in free)]
            for i, name in enumerate(self.data["routers"])
        ]
        causes = [
            [label(row), cause["module"] or "the model", cause["op"], str(cause["token"])]
            for row in rows
            if (cause := row["first_difference"])
        ]
        tables = [
            ("One forward pass against cached decoding", header, summary),
            ("Where the two first differ", ["policy", "module", "op", "token"], causes),
            ("Tokens with other experts, without replay", ["router", *map(label, free)], layers),
        ]
        return [table for table in tables if table[2]]

    def __str__(self) -> str:
        parts = [*map(shown, self.tables()[::-1])]
        ending = [f"{self.data['tokens']} tokens.", *self.data["notes"], self.verdict()]
        return "\n\n".join([*parts, "\n".join(ending)])


def gap(
    model: nn.Module, input_ids: Tensor, *, policies: "comparison.Policies | None" = None
) -> GapReport:
    """Measure cached decoding against one forward pass, and find where the two first differ.

    Both sides run eagerly, unchanged and then under each policy.

    Args:
        model: A Hugging Face decoder with a KV cache. It is left as it was.
        input_ids: Text for both sides to score; int64, [sequences, tokens], without padding.
        policies: Anything that `Policy.load` takes, or a list or dict of such. The default is the
            bound policy, or else "accurate".

    Returns:
        The figures. Print them, or read their `data["rows"]`: for each policy the `kl`, the
        `identical_logits`, and the `first_difference` with its `module`, `op` and `token`.

    Raises:
        PolicyError: If a policy cannot be read.
        ValueError: If the model has no KV cache, or the ids are not as described.

    Example:
        >>> print(fxprecision.gap(model, input_ids, policies="bitwise"))  # doctest: +SKIP
    """
    if not isinstance(input_ids, Tensor) or input_ids.dim() != 2 or input_ids.is_floating_point():
        raise InputError("gap needs input_ids as a tensor of integers, [sequences, tokens]")
    model = nn_modules.uncompiled(model)
    chosen = (policy_of(model) or "accurate") if policies is None else policies
    measured = Gap(model, comparison.named(chosen), lambda _: None)
    measured.add(Batch(((input_ids,), {}), input_ids))
    return measured.result(type(model).__name__)
