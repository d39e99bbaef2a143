"""Real architectures. The default run takes one of each routing family; `make zoo` takes all."""

import copy

import pytest
import torch

import fxprecision
from fxprecision.ir import steps
from fxprecision.policy import model as policy
from fxprecision.report.sites import NO_GRAPH
from fxprecision.tracing import explanation
from tests.support.fuzz import passes_only
from tests.support.helpers import BOUND, FP32, ROOT, error, exact, slow

pytest.importorskip("transformers", minversion="5.27")
from tests.support import zoo
from tests.support.zoo_table import is_one_op, surveyed, table, true_sites

pytestmark = pytest.mark.filterwarnings("ignore::fxprecision.errors.PrecisionWarning")

FAMILIES = ("mixtral", "deepseek_v3", "gpt_oss", "phimoe", "switch_transformers", "deepseek_v4")
ONE_OP = "mixtral qwen3_moe gpt_oss granitemoe deepseek_v3 glm4_moe nemotron_h minimax_m2"
# Their router modules hold other bf16 layers, so an fp32 copy is no reference for them.
DEEP_ROUTERS = ("doge", "zaya", "gemma4_text")


def some(chosen):
    marks = {True: (), False: pytest.mark.slow}
    return [pytest.param(name, marks=marks[name in chosen]) for name in zoo.ALL]


def by_role(sites):
    return {role: sorted({s.weight for s in sites if s.role == role}) for role in policy.ROLES}


def test_every_architecture_has_exactly_its_true_sites_and_most_routers_are_one_op():
    for name in zoo.ALL:
        sites, truth = surveyed(name)
        assert by_role(sites) == truth, name
    whole = {name for name in zoo.MOE if is_one_op(surveyed(name)[0])}
    assert whole >= set(ONE_OP.split())
    assert len(whole) >= 40
    assert table() in (ROOT / "docs/models.md").read_text()


@pytest.mark.parametrize("name", some(("granitemoe", "zaya")))
def test_explain(name):
    model, inputs = zoo.build(name)
    report = fxprecision.explain(model, kwargs=inputs)
    assert by_role(report.sites) == true_sites(model)
    skipped = {(site.role, site.reason) for site in report.sites if site.status != "applied"}
    assert skipped == ({("lm_head", NO_GRAPH)} if name == "switch_transformers" else set())
    if name in zoo.MOE:
        assert is_one_op(report.sites) == is_one_op(surveyed(name)[0])


@pytest.mark.parametrize("name", ["mixtral", "deepseek_v3", "llama"])
def test_renamed_modules_are_found_alike(name):
    model, inputs = zoo.build(name)
    weights = {
        role: {model.get_parameter(n) for n in names} for role, names in zoo.truth(model).items()
    }
    for parent in list(model.modules()):
        for old in {"gate", "lm_head"} & set(parent._modules):
            child = parent._modules["thing"] = parent._modules.pop(old)
            vars(parent)[old] = child  # the forward still finds it, but no path has the name
    sites = explanation.whole_model(model, ((), inputs), policy.resolve(None)).report().sites
    assert all(site.weight.endswith("thing.weight") for site in sites)
    assert {r: {model.get_parameter(n) for n in ns} for r, ns in by_role(sites).items()} == weights


@pytest.mark.parametrize("name", ["olmoe", "jamba", "ernie4_5_moe", "hunyuan_v1_moe", "afmoe"])
def test_architectures_outside_the_zoo(name):
    model, inputs = zoo.build(name, **{"attn_layer_offset": 1} if name == "jamba" else {})
    sites = fxprecision.apply(model, kwargs=inputs).report.sites
    sparse = [m for m in model.modules() if type(m).__name__.endswith("Experts")]
    assert [site.op for site in sites] == ["route"] * len(sparse) + ["linear"]
    assert model(**inputs).logits.dtype == FP32


@pytest.mark.parametrize("backend", [None, slow("eager")])
@torch.no_grad()
def test_a_hook_on_experts_that_are_called_from_a_region_sees_their_own_dtype(backend):
    original, inputs = zoo.build("dbrx")
    with fxprecision.apply(original, kwargs=inputs):
        model = copy.deepcopy(original)
    assert not original.transformer.blocks[0].ffn.experts._forward_pre_hooks
    experts, seen = model.transformer.blocks[0].ffn.experts, []
    experts.register_forward_pre_hook(lambda _, args: seen.append(args[2].dtype))
    output = (torch.compile(model, backend=backend) if backend else model)(**inputs)
    assert (seen, output.logits.dtype) == ([torch.bfloat16], FP32)
    fxprecision.apply(model, kwargs=inputs).remove()
    assert len(experts._forward_pre_hooks) == 1


def watch(model):
    """Record what goes into and out of routers, and the dtypes around experts and layers."""
    routed, seen = [], []

    def dtypes_of(values):
        flat = torch.utils._pytree.tree_leaves(values)
        return [v.dtype for v in flat if isinstance(v, torch.Tensor)]

    for path, module in model.named_modules():
        if zoo._ROUTER_CLASS.search(type(module).__name__):
            module.register_forward_hook(
                lambda m, args, kwargs, out: routed.append((m, args, kwargs, out)), with_kwargs=True
            )
        elif path.endswith(
            (".experts", ".norm", ".final_layer_norm", ".final_layernorm", ".ln_f", ".norm_f")
        ):
            module.register_forward_hook(lambda m, args, out: seen.append(dtypes_of((args, out))))
    return routed, seen


def check_router(module, args, kwargs, output):
    """Compare with the model's own router code, run in fp32 on the same input."""
    twin = copy.deepcopy(module).float()
    twin._forward_hooks.clear()
    wide = [a.float() if torch.is_tensor(a) and a.is_floating_point() else a for a in args]
    if type(module).__name__ == "ErgoTopkRouter":  # it is fp32 already, and rounds to x's dtype
        wide = args
    outputs = [o if isinstance(o, tuple) else (o,) for o in (output, twin(*wide, **kwargs))]
    for got, want in zip(*outputs, strict=True):
        if torch.is_tensor(got):  # sorted, since `topk(sorted=False)` promises no order
            limit = 1e-5 if got.dtype == FP32 and got.shape[-1] >= 8 else 4e-3
            assert (
                error(got.sort(-1).values, want.sort(-1).values) <= limit * got.is_floating_point()
            )


def routes():
    """By default these stop after the passes. Inductor builds a MoE in the README's example."""
    by_default = (*FAMILIES, "gemma2")
    for route, chosen in (("compiled", ()), ("applied", by_default)):
        yield from (pytest.param(*each.values, route, marks=each.marks) for each in some(chosen))
    for name in by_default:  # Dynamo takes long to trace these two
        costly = name in ("switch_transformers", "deepseek_v4")
        yield slow(name, "rewritten") if costly else (name, "rewritten")


@pytest.mark.parametrize(("name", "route"), list(routes()))
@torch.no_grad()
def test_values_and_dtypes(name, route, op_calls):
    model, inputs = zoo.build(name)
    routed, dtypes = watch(model)
    model(**inputs)
    dtypes_before = dtypes.copy()
    handle = fxprecision.apply(model, kwargs=inputs) if route == "applied" else None
    if handle:
        model(**inputs)  # so that the run below takes remembered decisions
    for record in (routed, dtypes, op_calls):
        record.clear()
    backend = {"compiled": "fxprecision", "rewritten": passes_only}.get(route)
    logits = (torch.compile(model, backend=backend) if backend else model)(**inputs).logits
    assert dtypes == dtypes_before != []

    truth = zoo.truth(model)
    if name == "switch_transformers" and not handle:
        truth["lm_head"] = []
    wanted = [model.get_parameter(n) for names in truth.values() for n in names]
    matches = [[torch.equal(c.weight, w.to(c.weight.dtype)) for w in wanted] for c in op_calls]
    assert all(map(any, matches))
    assert all(map(any, zip(*matches, strict=True)))
    for call in op_calls:
        got = call.result if call.tail == "store" else call.result[2]
        x = call.x.to(*call.spec.x_roundings(call.x.dtype) or [call.x.dtype])
        weight = call.weight.to(*call.spec.w_roundings(call.weight.dtype) or [call.weight.dtype])
        if got.numel():
            assert got.dtype == FP32
            assert error(got, steps.run(call.spec.steps, exact(x, weight), call.bias)) < BOUND
    if truth["lm_head"]:
        assert logits.dtype == FP32
        assert not torch.equal(logits, logits.bfloat16().float())
    if handle:
        handle.remove()
    for record in routed.copy() if name not in DEEP_ROUTERS else ():
        check_router(*record)
    if truth["lm_head"]:
        check_head(model, inputs, logits, op_calls[-1].x)


def check_head(model, inputs, logits, x):
    """Compare with what the model's own code makes of its head's matmul in float64."""
    head = model.get_output_embeddings()
    hook = head.register_forward_hook(
        lambda *_: exact(x, head.weight, head.bias).view(*logits.shape[:-1], -1)
    )
    assert error(logits, model(**inputs).logits) < BOUND
    hook.remove()


@pytest.mark.parametrize("name", some(("granitemoe", "gemma2", "deepseek_v3", "doge")))
def test_a_training_step_raises_no_false_alarm(name):
    model, inputs = zoo.build(name)
    for key, tensor in model.state_dict(keep_vars=True).items():
        if zoo._SELECTION_BIAS.search(key):  # some classes load it rounded, which is a true alarm
            tensor.data = tensor.data.float() + 1e-6
    fxprecision.apply(model, kwargs=inputs)
    assert all(site.status == "applied" for site in fxprecision.verify(model, kwargs=inputs).sites)
    with fxprecision.watch(model.train()):
        model(**inputs, use_cache=False).logits.float().logsumexp(-1).mean().backward()
    assert model.get_output_embeddings().weight.grad.any()


@pytest.mark.parametrize(
    "name", [p for p in some((*FAMILIES, "doge", "zaya")) if p.values[0] in zoo.MOE]
)
@pytest.mark.parametrize("preset", ["accurate", "fp32-lm-head"])
def test_routing_replays(name, preset):
    model, inputs = zoo.build(name)
    sites = fxprecision.apply(model, policy=preset).report.sites
    want = model(**inputs).logits
    with fxprecision.record_routing(model) as routing:
        assert torch.equal(model(**inputs).logits, want)
    with fxprecision.replay_routing(model, routing.ids):
        assert torch.equal(model(**inputs).logits, want)
    experts = min(site.shape[0] for site in sites if site.weight in routing.routers)
    given = (routing.ids + 3) % max(experts, routing.ids.max() + 1)
    with fxprecision.replay_routing(model, given), fxprecision.record_routing(model) as used:
        got = model(**inputs).logits
    assert torch.equal(used.ids, given)
    assert got.isfinite().all()
    assert not torch.equal(got, want)
    got.square().mean().backward()
    assert all(model.get_parameter(weight).grad.any() for weight in routing.routers)


@pytest.mark.parametrize("name", [p for p in some(("doge",)) if p.values[0] in zoo.MOE])
@torch.no_grad()
def test_a_compiled_bound_model_replays_with_the_bits_of_eager_code(name):
    model, inputs = zoo.build(name)
    fxprecision.apply(model)
    with fxprecision.record_routing(model) as routing:
        model(**inputs)
    found = []
    for run in (model, torch.compile(model, backend="eager")):
        with fxprecision.replay_routing(model, routing.ids.flip(0)):
            found.append(run(**inputs, use_cache=False).logits)
    assert torch.equal(*found)
