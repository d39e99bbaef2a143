"""Each module's part of the body: its rule, and turning the mode on around its `forward`.

Every module is wrapped, since any may be called on its own, or recomputed by a checkpoint.
"""

import inspect
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fxprecision import torch_private
from fxprecision.binding import body_mode
from fxprecision.body import findings, rotary
from fxprecision.body.rules import kernel_at
from fxprecision.errors import PrecisionWarning
from fxprecision.policy.model import Policy, body_rules
from fxprecision.report.body import Finding
from fxprecision.semantics.names import without_wrappers
from fxprecision.semantics.orders import CACHES


@dataclass
class Record:
    """What all parts of one model share.

    Attributes:
        told: The findings that have been warned of, by their keys.
        lasting: Those that no eager op gives away: from the trial in `apply`, or from compiling.
        autocast: The device type and dtype that a trainer's passes run in, if it uses autocast.
        mixes_packed: Where the trial saw one packed sequence reach into the next, if it did.
    """

    told: dict[tuple[str, str], Finding] = field(default_factory=dict)
    lasting: dict[tuple[str, str], Finding] = field(default_factory=dict)
    autocast: tuple[str, torch.dtype] | None = None
    mixes_packed: str | None = None


class Positions(NamedTuple):
    """Gives a Hugging Face decoder the `position_ids` that `generate` would.

    Left to itself it counts padding as positions, and a rotary embedding then rounds otherwise.
    """

    parameters: tuple[str, ...]  # of its forward

    def added_to(self, args: Any, kwargs: Any) -> Any:
        given = {**dict(zip(self.parameters, args, strict=False)), **kwargs}
        mask, tokens = given.get("attention_mask"), given.get("input_ids")
        tokens = given.get("inputs_embeds") if tokens is None else tokens
        if given.get("position_ids") is not None or "position_ids" in self.parameters[: len(args)]:
            return kwargs
        if not isinstance(mask, Tensor) or mask.dim() != 2 or tokens is None:
            return kwargs
        caches = [given[name] for name in CACHES if given.get(name) is not None]
        columns = torch.arange(tokens.shape[1], device=mask.device)
        columns = columns + caches[0].get_seq_length() if caches else columns
        counts = (mask != 0).cumsum(-1)[:, columns.clamp(max=mask.shape[1] - 1)]
        return {**kwargs, "position_ids": (counts - 1).clamp(min=0).to(tokens.device)}


@dataclass
class Part:
    """One module's part of the body.

    Attributes:
        kernel: None if no rule covers it.
        longest: For a rotary embedding, the length beyond which it follows the batch.
    """

    path: str
    kernel: str | None
    record: Record
    positions: Positions | None = None
    longest: int | None = None

    def changes_the_mode(self) -> bool:
        mode = body_mode.current()
        return self.kernel != (None if mode is None else mode.kernel)

    def check_call(self, args: Any, kwargs: Any) -> None:
        """Warn of an eager call that this module, for all its safe ops, cannot keep invariant."""
        if self.longest is not None:
            rotary.check_call(self.longest, args, kwargs)
        if self.positions is not None and self.record.mixes_packed and _is_packed(kwargs):
            why = f"the model lets one sequence reach the next, at {self.record.mixes_packed}"
            findings.tell("packed rows", f"{why}; pad them instead")

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        _warn_of_export()
        autocast = self.record.autocast
        if autocast is None or body_mode.current() or torch.is_autocast_enabled(autocast[0]):
            return body_mode.under(self.kernel, function, arguments, {})
        with torch.autocast(autocast[0], autocast[1]):
            return body_mode.under(self.kernel, function, arguments, {})


def _is_packed(kwargs: Any) -> bool:
    """Whether positions start again within a row, with nothing else to tell its sequences apart."""
    positions, others = kwargs.get("position_ids"), ("attention_mask", "cu_seq_lens_q")
    if not isinstance(positions, Tensor) or any(kwargs.get(name) is not None for name in others):
        return False
    return positions.shape[-1] > 1 and bool((positions[..., 1:] == 0).any())


@torch_private.constant
def _warn_of_export() -> None:
    if torch.compiler.is_exporting():  # asked in here, since to torch 2.11's Dynamo it always is
        message = "an exported program keeps the policy of its sites, but not of its body"
        warnings.warn(f"fxprecision: {message}", PrecisionWarning, stacklevel=2)


def _parameters(module: nn.Module) -> tuple[str, ...]:
    return tuple(inspect.signature(type(module).forward).parameters)[1:]


def _decoders(model: nn.Module) -> list[nn.Module]:
    """Return the innermost models that `generate` hands its `position_ids` down to."""

    def takes_positions(module: Any) -> bool:
        is_a_model = getattr(type(module), "main_input_name", None) == "input_ids"
        return is_a_model and {"position_ids", "attention_mask"} <= set(_parameters(module))

    models: list[Any] = [module for module in model.modules() if takes_positions(module)]
    if not any(each.can_generate() and not each.config.is_encoder_decoder for each in models):
        return []
    return [each for each in models if sum(map(takes_positions, each.modules())) == 1]


def plan(model: nn.Module, policy: Policy) -> dict[str, Part]:
    """Return a part for each module that has a `forward`, by its path; none without a body rule."""
    if not body_rules(policy):
        return {}
    record, decoders, parts = Record(), _decoders(model), {}
    for path, module in model.named_modules():
        own = "forward" in vars(module) or type(module).forward is not nn.Module.forward
        foreign = isinstance(module, getattr(torch.jit, "ScriptModule", ()))
        if own and not foreign and torch_private.uncompiled(module) is module:
            name = without_wrappers(f"{path}.")[:-1]
            parts[path] = Part(name, kernel_at(policy, name), record)
            if parts[path].kernel is not None:
                parts[path].longest = rotary.rescales_beyond(module)
                if module in decoders:
                    parts[path].positions = Positions(_parameters(module))
    return parts


torch_private.inline_only(Part.changes_the_mode, Positions.added_to, _warn_of_export)
torch_private.pass_through(Part.run)
