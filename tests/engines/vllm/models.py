"""Tiny checkpoints, and engines that run them."""

import json
import multiprocessing
import tempfile

from tests.engines.vllm.engine import main


def engine(model, policy=None, env=None, check=True, start="forkserver", **options):
    """Return what the engine saw or, without `check`, all that it printed as it stopped."""
    if policy is not None:
        options["additional_config"] = {
            "fxprecision": {"policy": policy, **options.pop("more", {})}
        }
    processes = multiprocessing.get_context(start)
    processes.set_forkserver_preload(["tests.engines.vllm.preload"])
    with tempfile.NamedTemporaryFile("r") as log:
        process = processes.Process(
            target=main, args=({"model": model, **options}, env or {}, log.name)
        )
        process.start()
        process.join()
        printed = log.read()
    assert (process.exitcode == 0) == check, printed[-12000:]
    if not check:
        return printed
    return {**json.loads(printed.split("RESULT ")[1].splitlines()[0]), "log": printed}
