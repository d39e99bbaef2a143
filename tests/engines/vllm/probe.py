"""A worker extension that compares each site with float64 on the input that it really gets."""

import time
from pathlib import Path

import torch
import torch.nn.functional as F
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.logits_processor import LogitsProcessor

from fxprecision.kernels import dispatch


def exact(x, weight):
    return torch.cat([F.linear(x.double(), block.double()) for block in weight.split(4096)], -1)


def relative(got, want):
    return float((got.double() - want).norm() / want.norm())


class Probe:
    def start_probe(self):
        """Ops and the expert choice are opaque to vLLM's compiler, so this sees compiled runs."""
        model, run = self.get_model(), dispatch.run
        names = {p.data_ptr(): name for name, p in model.named_parameters()}
        seen = self._seen = {
            "errors": {},
            "logits dtypes": {},
            "wrong": 0,
            "choices": 0,
            "log-probs": [],
        }
        last = {}

        def spy(tail, text, x, weight, **named):
            got, name = run(tail, text, x, weight, **named), names[weight.data_ptr()]
            rounded = weight.bfloat16() if '"w_casts":["bfloat16"]' in text else weight
            last["logits"] = want = exact(x, rounded)
            seen["errors"][name] = max(seen["errors"].get(name, 0), relative(got, want))
            return got

        def watch_choice(path, router):
            select = router.select_experts

            def checked(hidden_states, router_logits, *rest, **named):
                seen["logits dtypes"][path] = str(router_logits.dtype)
                weights, ids = select(hidden_states, router_logits, *rest, **named)
                want = last.pop("logits", None)
                if want is not None and want.shape == router_logits.shape:
                    true = select(hidden_states, want.float(), *rest, **named)[1]
                    seen["wrong"] += int((ids.sort().values != true.sort().values).any(-1).sum())
                    seen["choices"] += len(ids)
                return weights, ids

            router.select_experts = checked

        def watch_head(processor, arguments, logits):
            head, x = arguments[:2]
            want = (
                processor._gather_logits(exact(x, head.weight))
                if head.tp_size > 1
                else exact(x, head.weight)
            )
            if logits is not None:
                want = want[:, : processor.org_vocab_size] * processor.scale
                seen["head"] = (str(logits.dtype), relative(logits, want))
                seen["head is bf16"] = torch.equal(logits, logits.bfloat16().to(logits.dtype))
                top = want.log_softmax(-1).max(-1)
                seen["log-probs"] += zip(top.indices.tolist(), top.values.tolist(), strict=True)

        dispatch.run = spy
        for path, module in model.named_modules():
            if isinstance(module, MoERunner):
                watch_choice(path, module.router)
            elif isinstance(module, LogitsProcessor):
                module.register_forward_hook(watch_head)

    def probed(self):
        biases = [p for n, p in self.get_model().named_parameters() if "correction_bias" in n]
        return {**self._seen, "biases": [(str(b.dtype), b.float().tolist()) for b in biases]}

    def negate_head(self):
        self.get_model().lm_head.weight.data.neg_()

    def compiled_graphs(self):
        graphs = torch._dynamo.eval_frame._debug_get_cache_entry_list
        kinds = {type(block).forward.__code__ for block in self.get_model().hosted.blocks()}
        return sum(len(graphs(code)) for code in kinds)

    def receive_from(self, folder):
        """Put a file in the place of NCCL, which is all of a weight update that needs a GPU."""
        from vllm.distributed.weight_transfer import nccl_engine

        def consumer(iterator, post_unpack_func, **_):
            while not (file := Path(folder, "sent")).exists():
                time.sleep(0.02)
            tensors = torch.load(file)
            file.unlink()
            for (name, form), tensor in zip(iterator, tensors, strict=True):
                assert form == (list(tensor.shape), tensor.dtype), name
                post_unpack_func([(name, tensor)])

        nccl_engine.packed_nccl_broadcast_consumer = consumer
        vars(self.weight_transfer_engine).update(model_update_group=object(), packed=True)
