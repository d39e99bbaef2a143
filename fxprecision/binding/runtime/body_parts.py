"""Each module's part of the body: its rule, and turning the mode on around its `forward`.

Every module is wrapped, since any may be called on its own, or recomputed by a checkpoint.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from fxprecision import serialization, torch_private
from fxprecision.binding import body_mode
from fxprecision.binding.runtime.positions import Positions
from fxprecision.body import rotary
from fxprecision.report.body import Finding


@serialization.stored
@dataclass
class BodyState:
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


@serialization.stored
@dataclass
class BodyPart:
    """One module's part of the body.

    Attributes:
        kernel: None if no rule covers it.
        longest: For a rotary embedding, the length beyond which it follows the batch.
    """

    path: str
    kernel: str | None
    record: BodyState
    positions: Positions | None = None
    longest: int | None = None

    def changes_the_mode(self, args: Any, kwargs: Any) -> bool:
        mode = body_mode.current()
        kernel = None if mode is None else mode.kernel
        return self.kernel != kernel or self._has_needless_autocast(args, kwargs)

    def _has_needless_autocast(self, args: Any, kwargs: Any) -> bool:
        """Every module asks, since accelerate turns autocast on within the model's `forward`."""
        half = self.record.half
        if half is None or self.kernel is None or not torch.is_autocast_enabled(half[0]):
            return False
        return not _needs_a_cast((*args, *kwargs.values()), half[1])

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
        arguments = (module, forward, args, kwargs)
        half, autocast = self.record.half, self.record.autocast
        if half is not None and self._has_needless_autocast(args, kwargs):
            with torch.autocast(half[0], enabled=False):
                return body_mode.under(self.kernel, function, arguments, {})
        if half is None and autocast is not None and body_mode.current() is None:
            if not torch.is_autocast_enabled(autocast[0]):
                with torch.autocast(autocast[0], autocast[1]):
                    return body_mode.under(self.kernel, function, arguments, {})
        return body_mode.under(self.kernel, function, arguments, {})


def _needs_a_cast(inputs: tuple[Any, ...], dtype: torch.dtype) -> bool:
    """Whether a call relies on autocast: it has only floats, none in the model's dtype."""
    held = [value.dtype for value in inputs if isinstance(value, Tensor)]
    return bool(held) and all([each != dtype and each.is_floating_point for each in held])  # noqa: C419


torch_private.inline_only(
    BodyPart.changes_the_mode, BodyPart._has_needless_autocast, BodyPart.completed, _needs_a_cast
)
torch_private.pass_through(BodyPart.run)
