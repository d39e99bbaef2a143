"""`vllm serve` on loopback, with Granite's real weights."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


@contextlib.contextmanager
def server(model, ranks, log):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = f"""--host 127.0.0.1 --port {port} --tensor-parallel-size {ranks} --enforce-eager
        --max-model-len 128 --max-num-seqs 2 --kv-cache-memory-bytes {1 << 27}
        --worker-extension-cls tests.engines.vllm.probe.Probe"""
    env = {"FXPRECISION_POLICY": "accurate", "VLLM_SERVER_DEV_MODE": "1"}
    env["PYTHONPATH"] = os.pathsep.join([os.getcwd(), os.environ.get("PYTHONPATH", "")])
    env |= {"TORCHDYNAMO_DISABLE": "1", "OMP_NUM_THREADS": "1"}
    command = [Path(sys.executable).with_name("vllm"), "serve", model, *options.split()]
    with log.open("w") as output:
        process = subprocess.Popen(
            command, env=os.environ | env, stdout=output, stderr=output, start_new_session=True
        )
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(path, **body):
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}/{path}", json.dumps(body).encode(), headers
        )
        with direct.open(request, timeout=300) as answer:
            return json.load(answer)

    try:
        deadline = time.monotonic() + 900
        while "Application startup complete" not in log.read_text():
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-4000:]
            time.sleep(1)
        yield post
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.mark.parametrize(("layers", "ranks"), [(24, 1), (2, 2)])
def test_granite_answers_with_float64s_experts_and_log_probs(layers, ranks, tmp_path):
    model = GRANITE
    if layers < 24:
        model = tmp_path / "short"
        AutoModelForCausalLM.from_pretrained(GRANITE, num_hidden_layers=layers).save_pretrained(
            model
        )
        AutoTokenizer.from_pretrained(GRANITE).save_pretrained(model)
    with server(model, ranks, tmp_path / "log") as post:
        post("collective_rpc", method="start_probe")
        request = {"prompt": "The capital of France is", "max_tokens": 6, "ignore_eos": True}
        (choice,) = post("v1/completions", **request, temperature=0, logprobs=0)["choices"]
        results = post("collective_rpc", method="probed")["results"]
        reports = post("collective_rpc", method="fxprecision_report")["results"]
    assert layers < 24 or "Paris" in choice["text"]
    assert [len(report["sites"]) for report in reports] == [layers + 1] * ranks
    for seen in results:
        assert len(seen["errors"]) == layers + 1
        assert seen["wrong"] == 0 < seen["choices"]
    got = choice["logprobs"]["token_logprobs"]
    want = [value for _, value in results[0]["log-probs"]]
    print("largest log-prob error:", max(abs(a - b) for a, b in zip(got, want, strict=True)))
    assert got == pytest.approx(want, abs=5e-5)
