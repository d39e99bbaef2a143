"""Stopping an engine so that the last line of its output says what to change.

When a worker stops, vLLM's first process says only "see root cause above". So the worker leaves
its reason in a file, and that process raises it again.
"""

import contextlib
import os
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

from fxprecision.aliases import Function, VllmConfig
from fxprecision.engines.vllm import hooks
from fxprecision.errors import CoverageError
from fxprecision.patching import patch

_KEY = "fxprecision_stop"  # in `additional_config`: the first process's id, and the file


def stop(needs: list[str]) -> CoverageError:
    """Return the error. It is no `ValueError`, which pydantic would bury in a report of its own."""
    return CoverageError(
        "To go on without a trainer's bits, use the preset 'reproducible', or on a GPU set "
        "VLLM_BATCH_INVARIANT=1, with which vLLM agrees with itself. For a trainer's bits under a "
        f"rule for the body: {'; '.join(needs)}"
    )


def listen(config: VllmConfig) -> None:
    """Call this in the process that builds the config."""
    if _KEY not in config.additional_config:
        file = os.path.join(tempfile.gettempdir(), f"fxprecision-{uuid.uuid4().hex}")
        config.additional_config = {**config.additional_config, _KEY: [os.getpid(), file]}
        for engine in hooks.ENGINES:
            patch(hooks.find(*engine), "__init__", _start)


def _start(
    init: Function, engine: object, vllm_config: VllmConfig, *rest: object, **named: object
) -> None:
    try:
        init(engine, vllm_config, *rest, **named)
    except Exception as error:
        extra = vllm_config.additional_config
        if not (
            isinstance(extra, dict) and _KEY in extra and (file := Path(extra[_KEY][1])).exists()
        ):
            raise
        findings = file.read_text().splitlines()
        file.unlink()
        raise stop(findings) from error


@contextlib.contextmanager
def telling(config: VllmConfig) -> Iterator[None]:
    """In a worker, turn a `CoverageError` into that last line."""
    try:
        yield
    except CoverageError as error:
        first, file = config.additional_config[_KEY]
        if os.getpid() != first:
            Path(file).write_text("\n".join(error.findings))
        raise stop(error.findings) from error.__cause__
