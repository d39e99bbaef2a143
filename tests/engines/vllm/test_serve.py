"""`vllm serve` on loopback, with Granite's real weights."""

import contextlib
import json
import os
import sys
import urllib.request
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.servers import serving
from tests.engines.vllm.test_bitwise import identical_share, trainer
from tests.support.helpers import slow

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


@contextlib.contextmanager
def server(model, ranks, log, policy="accurate"):
    options = f"""--tensor-parallel-size {ranks} --enforce-eager --max-model-len 128
        --max-num-seqs 2 --kv-cache-memory-bytes {1 << 27}
        --worker-extension-cls tests.engines.vllm.probe.Probe"""
    env = {"FXPRECISION_POLICY": policy, "VLLM_SERVER_DEV_MODE": "1"}
    env["PYTHONPATH"] = os.pathsep.join([os.getcwd(), os.environ.get("PYTHONPATH", "")])
    env |= {"TORCHDYNAMO_DISABLE": "1", "OMP_NUM_THREADS": "1"}
    command = [Path(sys.executable).with_name("vllm"), "serve", model, *options.split()]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(path, **body):
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{url}/{path}", json.dumps(body).encode(), headers)
        with direct.open(request, timeout=300) as answer:
            return json.load(answer)

    with serving(command, os.environ | env, log, "Application startup complete") as url:
        yield post


@pytest.mark.parametrize(("layers", "ranks"), [slow(24, 1), (2, 2)])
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


@pytest.mark.slow
def test_granite_under_bitwise_answers_with_a_trainers_log_probs(tmp_path):
    request = {"prompt": ["The tide", "A recipe for bread:"], "max_tokens": 16, "ignore_eos": True}
    with server(GRANITE, 1, tmp_path / "log", "bitwise") as post:
        choices = post("v1/completions", **request, logprobs=0, return_token_ids=True)["choices"]
    sampled = [
        (each["prompt_token_ids"] + each["token_ids"], each["logprobs"]["token_logprobs"])
        for each in choices
    ]
    assert identical_share(trainer(GRANITE)[0], sampled) == 1
