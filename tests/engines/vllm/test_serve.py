"""`vllm serve` on loopback, with Granite's real weights."""

import contextlib
import json
import os
import sys
import urllib.request
from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.servers import Stopped, serving
from tests.engines.checkpoints import identical_share, trainer
from tests.engines.trainers import setups
from tests.engines.vllm import test_trl
from tests.support.helpers import slow

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
_DYNAMIC = """--hf-overrides {"max_position_embeddings":64,\
"rope_parameters":{"rope_type":"dynamic","rope_theta":1e4,"factor":2.0}}"""


@contextlib.contextmanager
def server(model, ranks, log, policy="accurate", more="--enforce-eager"):
    options = f"""--tensor-parallel-size {ranks} {more} --max-model-len 128
        --max-num-seqs 2 --kv-cache-memory-bytes {1 << 27}
        --worker-extension-cls tests.engines.vllm.probe.Probe"""
    env = {"FXPRECISION_POLICY": policy, "VLLM_SERVER_DEV_MODE": "1"}
    env["PYTHONPATH"] = os.pathsep.join([os.getcwd(), os.environ.get("PYTHONPATH", "")])
    env |= {"TORCHDYNAMO_DISABLE": str(int("--enforce-eager" in more)), "OMP_NUM_THREADS": "1"}
    command = [Path(sys.executable).with_name("vllm"), "serve", model, *options.split()]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(path, **body):
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{url}/{path}", json.dumps(body).encode(), headers)
        with direct.open(request, timeout=300) as answer:
            return json.load(answer)

    with serving(command, os.environ | env, log, "Application startup complete") as url:
        post.url = url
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
    with server(GRANITE, 1, tmp_path / "log", "bitwise", more="") as post:
        choices = post("v1/completions", **request, logprobs=0, return_token_ids=True)["choices"]
    sampled = [
        (each["prompt_token_ids"] + each["token_ids"], each["logprobs"]["token_logprobs"])
        for each in choices
    ]
    assert identical_share(trainer(GRANITE)[0], sampled) == 1


@pytest.mark.parametrize(
    ("setup", "replay"), [("lora on fp32", True), slow("master weights", True)]
)
def test_trl_has_the_bits_of_a_separate_server(setup, replay, tmp_path, monkeypatch):
    from trl.generation import vllm_client

    def connect(client, device):
        client._preserved, client.communicator = [], None
        post("collective_rpc", method="receive_from", args=[str(tmp_path)])

    def producer(iterator, post_iter_func, **_):
        torch.save([post_iter_func(pair).clone() for pair in iterator], tmp_path / "part")
        (tmp_path / "part").rename(tmp_path / "sent")

    monkeypatch.setattr(vllm_client.VLLMClient, "init_communicator", connect)
    monkeypatch.setattr(vllm_client, "packed_nccl_broadcast_producer", producer)
    path, options = test_trl.saved(tmp_path), dict(test_trl.SETUPS[setup])
    flags = """--enforce-eager --logprobs-mode processed_logprobs
        --weight-transfer-config {"backend":"nccl"} --enable-scale-out"""
    flags += " --enable-return-routed-experts" * replay + " --return-sampling-mask" * (
        "top_k" in options
    )
    with server(path, 1, tmp_path / "log", "bitwise", flags) as post:
        options |= {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": post.url}
        adapter = "peft_config" in options and peft.LoraConfig(**options.pop("peft_config"))
        trainer = setups.trainer(
            "GRPO", path, adapter or None, 12, bf16=True, max_steps=3, **options
        )
        test_trl.assert_no_gap(test_trl.three_steps(trainer, replay=replay))


@pytest.mark.slow
def test_the_servers_last_line_says_what_a_worker_needs(tmp_path):
    with (
        pytest.raises(Stopped) as stopped,
        server(test_trl.saved(tmp_path), 1, tmp_path / "log", "bitwise", _DYNAMIC),
    ):
        pass
    assert str(stopped.value).strip().endswith("max_model_len to 64 or less")
