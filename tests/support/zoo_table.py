"""The table in docs/models.md: `python -m tests.support.zoo_table`."""

import functools
import re

from fxprecision.policy import model as policy
from fxprecision.tracing import explanation
from tests.support import zoo


def true_sites(model):
    return {role: sorted(names) for role, names in zoo.truth(model).items()}


@functools.cache
def surveyed(name):
    model, inputs = zoo.build(name)
    report = explanation.whole_model(model, ((), inputs), policy.resolve(None)).report()
    return report.sites, true_sites(model)


# Why `bitwise` warns. A test holds the real warnings to this.
NOT_INVARIANT = {
    "switch_transformers": "routing with a capacity",
    "doge": "mixes tokens",
    "minimax_m3_vl_text": "depends on padding",
}
# Why vLLM stops under `bitwise`.
_OWN_STATE = (
    """axk2 deepseek_v32 deepseek_v4 dots3_note_text inkling2_text inkling2_loop_text zaya"""
)
NOT_HOSTED = {
    **NOT_INVARIANT,
    **dict.fromkeys(
        [*_OWN_STATE.split(), "qwen4_exp_text", "glm5_next"], "a cache of its own kind"
    ),
    **dict.fromkeys(("t5", "switch_transformers"), "not a text decoder"),
}


def is_one_op(sites):
    routers = [site for site in sites if site.role == "router"]
    return all(s.op == "route" and not any("Inductor" in n for n in s.notes) for s in routers)


def _steps(site):
    return ", ".join(re.sub(r"\(.*", "", step) for step in site.fused)


def table():
    lines = [
        "| Architecture | `bitwise` | In vLLM | Routers | One op | Fused into the router "
        "| Into the head |"
    ]
    lines.append("|---" * 7 + "|")
    for name in zoo.ALL:
        *routers, head = sites = surveyed(name)[0]
        whole = ("yes" if is_one_op(sites) else "no") if routers else ""
        fused = _steps(routers[-1]) if routers else ""
        bits = f"warns: {NOT_INVARIANT[name]}" if name in NOT_INVARIANT else "identical"
        served = NOT_HOSTED.get(name, "identical")
        if name in NOT_HOSTED:
            served = "stops" if served == NOT_INVARIANT.get(name) else f"stops: {served}"
        bits = f"{bits} | {served}"
        lines.append(f"| {name} | {bits} | {len(routers)} | {whole} | {fused} | {_steps(head)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(table())
