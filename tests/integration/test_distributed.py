from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.helpers import python, slow


@pytest.mark.parametrize("compiler", ["aot", slow("inductor")])
def test_twenty_steps_on_two_ranks_follow_hand_written_fp32_sites(compiler, tmp_path):
    cases = ["ddp", "fsdp", "tensor_parallel", "bitwise"]

    def rank(number):
        arguments = ("-m", "tests.support.two_ranks", number, tmp_path / "store", compiler, *cases)
        return python(*arguments, env={"CUDA_VISIBLE_DEVICES": ""}, check=False)

    with ThreadPoolExecutor(2) as pool:
        for done in list(pool.map(rank, (0, 1))):
            assert done.stdout.split() == [*cases, "passed"], done.stderr[-3000:]
