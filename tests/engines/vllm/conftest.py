"""These run under `make test-vllm`, in the environment that `install.py` makes."""

import importlib.util
import os

from tests.engines.vllm.install import ENVIRONMENT

if importlib.util.find_spec("vllm") is None:
    collect_ignore_glob = ["test_*.py"]
else:
    os.environ.pop("TRITON_INTERPRET", None)
    os.environ.update(ENVIRONMENT, VLLM_LOGGING_LEVEL="INFO")  # or importing TRL would silence it
