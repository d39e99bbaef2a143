"""Running an engine's server for the length of a block."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import requests

from fxprecision.aliases import Json

_SGLANG = {"SGLANG_USE_CPU_ENGINE": "1", "TORCHDYNAMO_DISABLE": "1", "DO_NOT_TRACK": "1"}
_SGLANG |= {"SGLANG_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
_SGLANG |= {"SGLANG_PYSPY_DUMP_BEFORE_CRASH": "0", "SGLANG_CUDA_COREDUMP_BEFORE_CRASH": "0"}
_SGLANG |= {"HF_HUB_DISABLE_TELEMETRY": "1"}
_FLAGS = """--device cpu --attention-backend torch_native --skip-tokenizer-init
--max-total-tokens 1024 --disable-overlap-schedule --grammar-backend none
--skip-server-warmup"""


class Stopped(Exception):
    """The server has exited. Its text is the end of its log."""


@contextlib.contextmanager
def serving(command: list[str], env: dict[str, str], log: Path, ready: str) -> Iterator[str]:
    """Start `command` on a free port of loopback, wait for `ready` in its log, and give its URL."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    with log.open("w") as output:
        process = subprocess.Popen(
            command, env=env, stdout=output, stderr=output, start_new_session=True
        )
    try:
        deadline = time.monotonic() + 900
        while ready not in log.read_text():
            if process.poll() is not None or time.monotonic() > deadline:
                raise Stopped(log.read_text()[-6000:])
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


class Sglang:
    """A client of one SGLang server."""

    def __init__(self, url: str) -> None:
        self.url, self.http = url, requests.Session()
        self.http.trust_env = False  # no proxy

    def generate(
        self, prompt: list[int] | list[list[int]], tokens: int, temperature: float = 0
    ) -> Any:
        sampling = {"temperature": temperature, "max_new_tokens": tokens, "ignore_eos": True}
        request: Json = {"input_ids": prompt, "sampling_params": sampling}
        request |= {"return_logprob": True, "return_routed_experts": True}
        return self.http.post(f"{self.url}/generate", json=request, timeout=600).json()


@contextlib.contextmanager
def sglang_on_cpu(
    model: Path | str, folder: Path, flags: str = "--enable-return-routed-experts", **more: str
) -> Iterator[str]:
    """Serve a checkpoint, with `folder` for its files and `more` in its environment."""
    variables = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"} | _SGLANG | more
    # A file, since torch's TCP store would listen on every interface.
    variables["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{folder}/{time.time_ns()}"
    command = [sys.executable, "-m", "sglang.launch_server", "--model-path", str(model)]
    with serving(
        [*command, *f"{_FLAGS} {flags}".split()], variables, folder / "log", "ready to roll"
    ) as url:
        yield url
