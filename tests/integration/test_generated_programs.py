"""A sample of `python -m tests.support.fuzz`."""

import pytest

from tests.support import fuzz


@pytest.mark.parametrize("seed", [*range(9), 55, 119, 231])
def test_a_generated_program_is_exact_in_every_way(seed):
    assert fuzz.outcomes(seed) == dict.fromkeys(fuzz.WAYS, "exact")
