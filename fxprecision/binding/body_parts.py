"""Each module's part of the body: its rule, and turning the mode on around its `forward`.

Every module is wrapped, since any may be called on its own, or recomputed by a checkpoint.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from fxprecision import torch_private
from fxprecision.binding import body_mode, positions
from fxprecision.binding.positions import Positions
from fxprecision.body import rotary
from fxprecision.body.rules import kernel_at
from fxprecision.ir import dtypes
from fxprecision.policy.model import Policy, body_rules
from fxprecision.report.body import Finding
from fxprecision.semantics.names import without_wrappers


@dataclass
class Record:
    """What all parts of one model share.

    Attributes:
        told: The findings that have been warned of, by their keys.
        lasting: Those that no eager op gives away: from the trial in `apply`, or from compiling.
        autocast: The device type and dtype that a trainer's passes run in, if it uses autocast.
        half: The device type and dtype of a 16-bit model that runs without autocast. Autocast
            would only round what such a model keeps in fp32, so it is turned off within it.
        tried: Whether the trial in `apply` has run.
        takes_masks: Whether the trial found that the decoder reads our masks as we mean them.
        mixes_packed: Where the trial saw one packed sequence reach into the next, if it did.
    """

    told: dict[tuple[str, str], Finding] = field(default_factory=dict)
    lasting: dict[tuple[str, str], Finding] = field(default_factory=dict)
    autocast: tuple[str, torch.dtype] | None = None
    half: tuple[str, torch.dtype] | None = None
    tried: bool = False
    takes_masks: bool = False
    mixes_packed: str | None = None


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

    def completed(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Return the arguments that the module gets, and warn of what they break."""
        if self.longest is not None and not torch.compiler.is_compiling():
            rotary.check_call(self.longest, args, kwargs)
        if self.positions is None:
            return args, kwargs
        record = self.record
        return self.positions.completed(
            module, args, kwargs, record.takes_masks, record.mixes_packed
        )

    def run(
        self, function: Callable[..., Any], module: Any, forward: Any, args: Any, kwargs: Any
    ) -> Any:
        """Call `function` on the other arguments, with the mode on and the same autocast always."""
        arguments, half, autocast = (
            (module, forward, args, kwargs),
            self.record.half,
            self.record.autocast,
        )
        if body_mode.current() is None:
            if half is not None and not _needs_a_cast((*args, *kwargs.values()), half[1]):
                if torch.is_autocast_enabled(half[0]):
                    with torch.autocast(half[0], enabled=False):
                        return body_mode.under(self.kernel, function, arguments, {})
            elif autocast is not None and not torch.is_autocast_enabled(autocast[0]):
                with torch.autocast(autocast[0], autocast[1]):
                    return body_mode.under(self.kernel, function, arguments, {})
        return body_mode.under(self.kernel, function, arguments, {})


def _needs_a_cast(inputs: tuple[Any, ...], dtype: torch.dtype) -> bool:
    """Whether a call relies on autocast: it has only floats, none in the model's dtype."""
    held = [value.dtype for value in inputs if isinstance(value, Tensor)]
    return bool(held) and all([each != dtype and each.is_floating_point for each in held])  # noqa: C419


def half_of(model: nn.Module) -> tuple[str, torch.dtype] | None:
    """The largest weight decides, since adapters, norms and routers may be in fp32."""
    weights = [p for p in model.parameters() if p.is_floating_point()]
    largest = max(weights, key=Tensor.numel, default=None)
    if largest is None or largest.dtype not in dtypes.HALVES or largest.is_meta:
        return None
    device = largest.device.type
    return None if torch.is_autocast_enabled(device) else (device, largest.dtype)


def plan(model: nn.Module, policy: Policy) -> dict[str, Part]:
    """Return a part for each module that has a `forward`, by its path; none without a body rule."""
    if not body_rules(policy):
        return {}
    record, decoders, parts = Record(half=half_of(model)), positions.plan(model), {}
    for path, module in model.named_modules():
        own = "forward" in vars(module) or type(module).forward is not nn.Module.forward
        foreign = isinstance(module, getattr(torch.jit, "ScriptModule", ()))
        if own and not foreign and torch_private.uncompiled(module) is module:
            name = without_wrappers(f"{path}.")[:-1]
            parts[path] = Part(name, kernel_at(policy, name), record)
            if parts[path].kernel is not None:
                parts[path].longest = rotary.rescales_beyond(module)
                parts[path].positions = decoders.get(module)
    return parts


torch_private.inline_only(Part.changes_the_mode, Part.completed, _needs_a_cast)
torch_private.pass_through(Part.run)
