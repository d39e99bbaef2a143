"""A faulty pass is undone, and the report says why."""

import pytest
import torch

from fxprecision.compiler import dynamo
from fxprecision.passes import runner
from fxprecision.passes.graph import nodes
from tests.support.helpers import BOUND, FP32, error, exact, head, randn

FAULTS = {
    "shape": lambda graph, first, second: graph.call_method("unsqueeze", (second, 0)),
    "dtype": lambda graph, first, second: graph.call_method("bfloat16", (second,)),
    "grad": lambda graph, first, second: graph.call_method("detach", (second,)),
    "alias|memory|storage": lambda graph, first, second: first,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault):
    def planted(context):
        (graph,) = context.graphs
        output = graph.output_node()
        first, second = output.args[0]
        with graph.inserting_before(output):
            output.args = ((first, FAULTS[fault](graph, first, second)),)

    def backend(module, _):
        context = dynamo.context_for(nodes.graphs_in(module), None)
        runner.run(context, (*runner.ANALYSIS, runner.apply_policy, planted, runner.lower))
        notes.extend(context.report().sites[0].notes)
        module.recompile()
        return module

    def forward(m, x):
        logits = m.lm_head(x)
        return logits, logits.clone()

    model, x, notes = head(randn(40, 32), forward), randn(6, 32), []
    logits, copy = torch.compile(model, backend=backend)(x)
    assert any(word in note for word in fault.split("|") for note in notes), notes
    assert (copy.dtype, copy.requires_grad, copy.is_set_to(logits)) == (FP32, True, False)
    assert error(copy, exact(x, model.lm_head.weight)) < BOUND
