"""One generated Triton kernel of each tail is kept in `snapshots/`, for readers and reviewers.

After a change that is meant, run `python -m tests.kernels.test_snapshots` and read the diff.
"""

from pathlib import Path

import pytest

from benchmarks import kernel_report
from benchmarks.shapes import MODELS
from fxprecision.kernels.gpu import hardware, source, tiles
from fxprecision.kernels.problem import Problem
from fxprecision.kernels.tails.table import TAILS

FOLDER = Path(__file__).with_name("snapshots")


def generated(tail):
    """The first kernel of that tail which DeepSeek-V3 needs on an H100, training on 64 tokens."""
    case = next(c for c in kernel_report.cases_of(MODELS[0], 64, trained=True) if c.tail == tail)
    problem, gpu = (
        Problem.of(tail, case.spec, case.x, case.weight, case.named),
        hardware.GPUS["sm_90"],
    )
    tile = next(tile for tile in tiles.candidates(problem, gpu) if tile != tiles.CUBLAS)
    return source.generate(problem, tile, gpu)


@pytest.mark.parametrize("tail", TAILS)
def test_the_snapshot_is_what_is_generated(tail):
    assert generated(tail) == (FOLDER / f"{tail}.expected").read_text()


if __name__ == "__main__":
    for tail in TAILS:
        (FOLDER / f"{tail}.expected").write_text(generated(tail))
