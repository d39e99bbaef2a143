"""One of two gloo ranks that host models with a tied head. Arguments: RANK STORE NAME..."""

import copy
import datetime
import os
import sys

import torch
import torch.distributed as dist

import fxprecision
from fxprecision.engines.hosted import startup_check
from fxprecision.engines.hosted.building import blank
from fxprecision.engines.hosted.model import Hosted
from tests.engines.test_hosted import BITWISE, as_saved
from tests.support import zoo
from tests.support.helpers import BF16


@torch.no_grad()
def has_the_bits_of_one_device(name, vocabulary):
    model = zoo.build(name, tie_word_embeddings=True, vocab_size=vocabulary)[0]
    own = blank(copy.deepcopy(model.config), torch.device("cpu"), dist.group.WORLD, dtype=BF16)
    (hosted := Hosted(own)).weights.load(as_saved(model))
    startup_check.bind(hosted, BITWISE, 128)
    fxprecision.apply(model, policy=BITWISE)
    ids = torch.linspace(3, vocabulary - 1, 20).long()  # from each rank's part of the table
    (got,) = startup_check.Served(hosted, [ids]).step({0: len(ids)})
    return torch.equal(got, model(ids[None], use_cache=False).logits[0])


if __name__ == "__main__":
    rank, store, *names = sys.argv[1:]
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=240)
    dist.init_process_group("gloo", f"file://{store}", timeout, world_size=2, rank=int(rank))
    for name in names:
        print(name, *(has_the_bits_of_one_device(name, size) for size in (512, 515)))
    dist.destroy_process_group()
