from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.helpers import python


@pytest.mark.parametrize("case", ["ddp", "fsdp", "tensor_parallel"])
def test_twenty_steps_on_two_ranks_follow_hand_written_fp32_sites(case, tmp_path):
    def rank(number):
        arguments = ("-m", "tests.support.two_ranks", case, number, tmp_path / "store")
        return python(*arguments, env={"CUDA_VISIBLE_DEVICES": ""}, check=False)

    with ThreadPoolExecutor(2) as pool:
        for done in list(pool.map(rank, (0, 1))):
            assert done.stdout.strip() == "passed", done.stderr[-3000:]
