"""Running an engine's server for the length of a block."""

import contextlib
import os
import signal
import socket
import subprocess
import time


class Stopped(Exception):
    """The server has exited. Its text is the end of its log."""


@contextlib.contextmanager
def serving(command, env, log, ready):
    """Start `command` on a free port of loopback, wait for `ready` in its log, and give its URL."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    with log.open("w") as output:
        options = {"stdout": output, "stderr": output, "start_new_session": True}
        process = subprocess.Popen(command, env=env, **options)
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
