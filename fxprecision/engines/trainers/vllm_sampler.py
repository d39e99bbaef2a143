"""Asking the vLLM that generates for a TRL trainer, in its process or behind a server."""

import base64
import contextlib
import io
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fxprecision.aliases import Function, GRPOTrainer, Json
from fxprecision.patching import wrapped
from fxprecision.policy.model import Policy, body_rules, resolve

Routed = tuple[list[int], Tensor]  # a sequence, and its ids as [tokens - 1, layers, top_k]


class Served(NamedTuple):
    """How the engine was started.

    Attributes:
        hosted: Its report's entry of that name, if it hosts a transformers model.
        routes: Whether it returns routed experts.
    """

    policy: Policy | None
    hosted: Json | None
    routes: bool


def served_for(trainer: GRPOTrainer) -> Served | None:
    """Return None for a trainer without TRL's `VLLMGeneration`. Every process must call this."""
    if (generation := getattr(trainer, "vllm_generation", None)) is None:
        return None
    found = None
    if generation.mode == "colocate":
        config = generation.llm.llm_engine.vllm_config
        routes = getattr(config, "aux_output_config", config.model_config)
        return _served(config.additional_config, vars(routes), generation.llm.collective_rpc)
    if trainer.accelerator.is_main_process:
        client = generation.vllm_client
        config = client.get_server_info()

        def ask(method: str) -> list[Json]:
            return client._post(f"{client.base_url}/collective_rpc", json={"method": method})[
                "results"
            ]

        routes = config.get("aux_output_config", config["model_config"])
        found = _served(config["additional_config"], routes, ask)
    return _from_the_main_process(found)


def _served(extra: Json, routes: Json, ask: Function) -> Served:
    policy = resolve(extra["fxprecision"]["policy"]) if "fxprecision" in extra else None
    hosted = ask("fxprecision_report")[0].get("hosted") if policy and body_rules(policy) else None
    return Served(policy, hosted, routes["enable_return_routed_experts"])


def _from_the_main_process(value: object) -> Any:
    from accelerate.utils import broadcast_object_list

    return broadcast_object_list([value])[0]


@contextlib.contextmanager
def routed_experts(trainer: GRPOTrainer, into: list[Any], kind: Function) -> Iterator[None]:
    """Add `kind(tokens, ids)` to a list for each sequence that vLLM returns. TRL drops the ids."""
    generation, heard = trainer.vllm_generation, list[Routed]()

    def in_process(generate: Function, *args: object, **kwargs: object) -> Any:
        for result in (results := generate(*args, **kwargs)):
            for each in result.outputs:
                heard.append(
                    ([*result.prompt_token_ids, *each.token_ids], _ids(each.routed_experts))
                )
        return results

    def over_http(post: Function, url: str, **kwargs: Any) -> Json:
        for each in (answer := post(url, **kwargs) or {}).get("choices", ()):
            prompt = each.get("prompt_token_ids") or kwargs["json"]["token_ids"]
            ids = np.load(io.BytesIO(base64.b64decode(each["routed_experts"])))
            heard.append(([*prompt, *each["token_ids"]], _ids(ids)))
        return answer

    def shared(generate: Function, *args: object, **kwargs: object) -> Any:
        result = generate(*args, **kwargs)
        every = _from_the_main_process(heard) if generation.mode == "server" else heard
        into.extend(kind(torch.tensor(tokens, device="cpu"), ids) for tokens, ids in every)
        heard.clear()
        return result

    with contextlib.ExitStack() as stack:
        if generation.mode == "colocate":
            stack.enter_context(wrapped(generation.llm, "generate", in_process))
        elif trainer.accelerator.is_main_process:
            stack.enter_context(wrapped(generation.vllm_client, "_post", over_http))
        stack.enter_context(wrapped(generation, "generate", shared))
        yield


def _ids(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array.astype(np.int32))
