"""A GRPO step, against TRL's own fp32 head: `python -m tests.engines.trainers.step_time`.

It is a benchmark, and lives here because it shares the tests' trainers.
"""

import statistics
import tempfile
import time

import fxprecision
from tests.engines.trainers import setups


def main():
    with tempfile.TemporaryDirectory() as folder:
        setups.checkpoint(folder, hidden_size=1024, vocab_size=32000)
        options = {"words": 16, "max_steps": 1}
        ours = setups.trainer("GRPO", folder, **options)
        theirs = setups.trainer("GRPO", folder, cast_lm_head_to_fp32=True, **options)
        fxprecision.apply(ours)
        times = {ours: [], theirs: []}
        for _ in range(4):
            for trainer, taken in times.items():
                start = time.perf_counter()
                trainer.train()
                taken.append(time.perf_counter() - start)
    bound, cast = (statistics.median(taken[1:]) for taken in times.values())
    print(f"apply: {bound:.2f} s; cast_lm_head_to_fp32: {cast:.2f} s; {cast / bound:.2f}x as fast")


if __name__ == "__main__":
    main()
