"""Blocks that are empty, overlap, fail or outlive their binding."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import fxprecision
from fxprecision import record_routing, replay_routing
from tests.replay.models import HIDDEN, Sparse, bound, random_ids


def test_a_block_in_which_the_model_never_ran_says_so():
    model, _ = bound(Sparse())
    warns = pytest.warns(fxprecision.PrecisionWarning, match="did not run")
    with warns, replay_routing(model, random_ids(2, 6, 1)), record_routing(model) as routing:
        pass
    with pytest.raises(ValueError, match="did not run"):
        _ = routing.ids


def test_an_empty_batch():
    model, x = bound(Sparse())
    with replay_routing(model, random_ids(0, 6, 1)), record_routing(model) as routing:
        model(x[:0])
    assert routing.ids.shape == (0, 6, 1, 2)


def test_blocks_must_nest_and_leave_nothing_behind():
    model, x = bound(Sparse(), Sparse())
    free, given = model(x), random_ids(2, 6, 2)
    with record_routing(model[0]), pytest.raises(ValueError, match="a part of this model"):
        replay_routing(model, given).__enter__()
    first, second = replay_routing(model, given), record_routing(model)
    first.__enter__(), second.__enter__()
    with ThreadPoolExecutor(1) as pool, pytest.raises(ValueError, match="another thread"):
        pool.submit(record_routing(model).__enter__).result()
    with pytest.raises(ValueError, match="must nest"):
        first.__exit__(None, None, None)
    second.__exit__(None, None, None)
    assert torch.equal(model(x), free)


def test_a_pass_that_raised_can_be_tried_again():
    class Fails(nn.Module):
        armed = False

        def forward(self, x):
            if self.armed:
                self.armed = False
                raise MemoryError
            return x

    shared, given = Sparse(), random_ids(2, 6, 2)
    model, x = bound(shared, Fails(), shared)
    model[1].armed = True
    with replay_routing(model, given):
        with pytest.raises(MemoryError):
            model(x)
        model(x)
    assert torch.equal(torch.stack(shared.ran[-2:], 2), given)


def test_binding_again_within_a_block_is_an_error():
    model, x = bound(Sparse())
    with pytest.raises(ValueError, match="replayed"), replay_routing(model, random_ids(2, 6, 1)):
        fxprecision.apply(model, (x,))


def test_a_top_k_that_has_changed_is_an_error():
    model, x = bound(Sparse())
    model[0].top_k = 4
    with pytest.raises(ValueError, match=r"gate\.weight"), record_routing(model):
        model(x)


@pytest.mark.parametrize("whole", [False, True])
def test_new_batch_sizes_compile_nothing(whole):
    (model, _), graphs = bound(Sparse()), []
    (model if whole else model[0]).compile(
        backend=lambda graph, _: graphs.append(graph) or graph, dynamic=True
    )
    for batch, length in ((3, 6), (4, 6), (5, 9), (7, 2)):
        given = random_ids(batch, length, 1)
        with replay_routing(model, given), record_routing(model) as routing:
            model(torch.randn(batch, length, HIDDEN))
        assert torch.equal(routing.ids, given)
    assert len(graphs) == 1
