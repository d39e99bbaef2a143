"""Each module's part of the body: its rule, and turning the mode on around its `forward`.

Every module is wrapped, since any may be called on its own, or recomputed by a checkpoint.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from fxprecision import serialization
from fxprecision._torch import dynamo_hints
from fxprecision.aliases import Args, Function, Kwargs
from fxprecision.binding.runtime import mode
from fxprecision.binding.runtime.positions import Positions
from fxprecision.body import recurrent, rotary
from fxprecision.report.sites import Finding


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
        takes_spans: Whether it also hands spans on to attention, in the place of a mask.
        mixes_packed: Where the trial saw one packed sequence reach into the next, if it did.
        counts_holes: Where it saw padding between two turns change a later token, if it did.
        files: The Python modules that hold its recurrent layers.
    """

    told: dict[tuple[str, str], Finding] = field(default_factory=dict)
    lasting: dict[tuple[str, str], Finding] = field(default_factory=dict)
    autocast: tuple[str, torch.dtype] | None = None
    half: tuple[str, torch.dtype] | None = None
    tried: bool = False
    takes_masks: bool = False
    mixes_packed: str | None = None
    takes_spans: bool = False
    counts_holes: str | None = None
    files: Sequence[str] = ()

    def __post_init__(self) -> None:
        for file in self.files:  # also as a pickle loads, in a process where `apply` has not run
            recurrent.cover(file)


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

    def changes_the_mode(self, args: Args, kwargs: Kwargs) -> bool:
        body = mode.current_body()
        kernel = None if body is None else body.kernel
        return self.kernel != kernel or self._has_needless_autocast(args, kwargs)

    def _has_needless_autocast(self, args: Args, kwargs: Kwargs) -> bool:
        """Every module asks, since accelerate turns autocast on within the model's `forward`."""
        half = self.record.half
        if half is None or self.kernel is None or not torch.is_autocast_enabled(half[0]):
            return False
        return not _needs_a_cast((*args, *kwargs.values()), half[1])

    def completed(self, module: nn.Module, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        """Return the arguments that the module gets, and warn of what they break."""
        if self.longest is not None and not torch.compiler.is_compiling():
            rotary.check_call(self.longest, args, kwargs)
        if self.positions is None:
            return args, kwargs
        return self.positions.completed(module, args, kwargs, self.record)

    def run(
        self, function: Function, module: nn.Module, forward: Function, args: Args, kwargs: Kwargs
    ) -> Any:
        """Call `function` on the other arguments, with the mode on and the same autocast always."""
        arguments = (module, forward, args, kwargs)
        half, autocast = self.record.half, self.record.autocast
        if half is not None and self._has_needless_autocast(args, kwargs):
            with torch.autocast(half[0], enabled=False):
                return mode.with_body(self.kernel, function, arguments, {})
        if half is None and autocast is not None and mode.current_body() is None:
            if not torch.is_autocast_enabled(autocast[0]):
                with torch.autocast(autocast[0], autocast[1]):
                    return mode.with_body(self.kernel, function, arguments, {})
        return mode.with_body(self.kernel, function, arguments, {})


def _needs_a_cast(inputs: Args, dtype: torch.dtype) -> bool:
    """Whether a call relies on autocast: it has only floats, none in the model's dtype."""
    held = [value.dtype for value in inputs if isinstance(value, Tensor)]
    return bool(held) and all([each != dtype and each.is_floating_point for each in held])  # noqa: C419


dynamo_hints.inline_only(
    BodyPart.changes_the_mode, BodyPart._has_needless_autocast, BodyPart.completed, _needs_a_cast
)
dynamo_hints.pass_through(BodyPart.run)
