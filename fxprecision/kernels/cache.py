"""The folder for built kernels and tuning results."""

import os
import tempfile
from pathlib import Path


def directory() -> Path:
    """Return `$FXPRECISION_CACHE_DIR`, or `fxprecision` in the user's cache folder."""
    if chosen := os.environ.get("FXPRECISION_CACHE_DIR"):
        path = Path(chosen)
    else:
        path = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fxprecision"
    path.mkdir(parents=True, exist_ok=True)
    return path


def write(path: Path, data: bytes) -> None:
    """Write a whole file or none of it: other processes may be reading the same path."""
    descriptor, scratch = tempfile.mkstemp(dir=path.parent, suffix=".part")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
        os.replace(scratch, path)
    except BaseException:
        os.unlink(scratch)
        raise
