"""`record_routing` and `replay_routing`: the experts that a bound model's routers choose."""

import contextlib
from collections.abc import Iterator

from torch import nn

from fxprecision.errors import warn
from fxprecision.replay import given
from fxprecision.replay.calls import Recording
from fxprecision.replay.state import opened, routers_of


@contextlib.contextmanager
def record_routing(model: nn.Module) -> Iterator[Recording]:
    """Record the experts that a bound model uses in a `with` block.

    The block holds one batch: a forward pass, or the calls of one `generate`.

    Args:
        model: A module that `apply` has bound.

    Yields:
        A recording. Its `ids` are int64, [batch, tokens, routers, top_k], and its `routers` names
        the third axis. Reading `ids` raises `ValueError` if the model did not run, or ran on
        several batches.

    Raises:
        ValueError: If the model is not bound, a router does not choose for each token, or a call
            does not fit the example run.

    Example:
        >>> with fxprecision.record_routing(model) as routing:  # doctest: +SKIP
        ...     sequences = model.generate(prompts, max_new_tokens=32)
    """
    sites, columns = routers_of(model)
    routing = Recording([column.name for column in columns])
    with opened(model, sites, routing) as state:
        routing._state = state
        try:
            yield routing
        finally:
            routing._close()


@contextlib.contextmanager
def replay_routing(
    model: nn.Module,
    ids: given.Ids,
    *,
    attention_mask: given.Array | None = None,
    position_ids: given.Array | None = None,
) -> Iterator[None]:
    """Make a bound model's routers choose the given experts in a `with` block.

    The top-k weights still come from the live logits, so the routers learn.

    Args:
        model: A module that `apply` has bound.
        ids: Tensors or NumPy arrays of any integer dtype, with a column for each router or for each
            layer, dense ones included. Either one of [batch, tokens, columns, top_k], laid out as
            the model's input is, where a token with -1 in every slot chooses for itself. Or a list
            with one [tokens, columns, top_k] for each sequence, as an engine returns it: without
            padding, and perhaps without the last token. Those then choose for themselves.
        attention_mask: For a list: which tokens of the model's input are real, [rows, tokens].
        position_ids: For a list: the positions in packed rows, [rows, tokens]. A sequence ends
            where they start again.

    Raises:
        ValueError: If the model is not bound, the shapes do not fit its run, or an id is out of
            range or repeated.
        TypeError: If `ids` are not integers.

    Warns:
        PrecisionWarning: If no router ran in the block.

    Example:
        >>> with fxprecision.replay_routing(model, routing.ids):  # doctest: +SKIP
        ...     logits = model(sequences[:, :-1]).logits
    """
    sites, columns = routers_of(model)
    block = given.read(model, ids, columns, attention_mask, position_ids)
    with opened(model, sites, block):
        yield
    block.check_used(columns)
    if not block.ran:
        warn("the model did not run in this block, so nothing was replayed", 3)
