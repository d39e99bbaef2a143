"""A sample of `python -m tests.support.fuzz`."""

import itertools

import pytest

from tests.support import fuzz, programs
from tests.support.helpers import slow

HARD = [
    {"function", "softmax"},
    {"noise", "logits' dtype"},
    {"chunked weight", "into the logits' dtype"},
    {"weight-first einsum", "temperature", "into the logits' dtype"},
    {"two weights", "groups"},
]


def first_with(parts):
    return next(s for s in itertools.count() if parts <= set(programs.generate(s).parts))


@pytest.mark.parametrize("seed", [0, *map(first_with, HARD), *map(slow, range(1, 9))])
def test_a_generated_program_is_exact_in_every_way(seed):
    assert fuzz.outcomes(seed) == dict.fromkeys(fuzz.WAYS, "exact")
