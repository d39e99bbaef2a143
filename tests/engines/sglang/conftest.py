"""These run under `make test-sglang`, in the environment that `install.sh` makes."""

import importlib.util

if importlib.util.find_spec("sglang") is None:
    collect_ignore_glob = ["test_*.py"]
