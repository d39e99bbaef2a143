"""The graphs and sites as they stood before a pass: to compare with, and to go back to."""

import copy
import dataclasses
from typing import Any, NamedTuple

from torch.fx import Node, map_arg

from fxprecision.passes.context import Context
from fxprecision.passes.graph import nodes
from fxprecision.semantics.matmuls import Gemm


class Was(NamedTuple):
    target: Any
    args: Any
    kwargs: Any
    value: Any  # the fake tensor


class Snapshot:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.nodes = {
            node: Was(node.target, node.args, node.kwargs, nodes.value_of(node))
            for graph in context.graphs
            for node in graph.nodes
        }
        self.found = [
            dataclasses.replace(found, site=_copied(found.site)) for found in context.found
        ]

    def changed(self, node: Node) -> bool:
        """Whether a node is new, or has another target or other arguments."""
        was = self.nodes.get(node)
        if was is None or was.target != node.target:
            return True
        return was.args is not node.args or was.kwargs is not node.kwargs

    def restore(self) -> None:
        """Put the graphs and sites back as they were. An erased node comes back as a new one."""
        now: dict[Node, Node] = {}
        for node, was in self.nodes.items():
            args, kwargs = map_arg((was.args, was.kwargs), now.__getitem__)  # type: ignore[misc]
            end = node.graph.output_node()
            if nodes.in_graph(node):
                now[node] = node
                node.target, node.args, node.kwargs = was.target, args, kwargs
                if node is not end:
                    end.prepend(node)
            else:
                with node.graph.inserting_before(end):
                    now[node] = node.graph.create_node(node.op, was.target, args, kwargs, node.name)
                now[node].meta = node.meta
            if was.value is not None:
                now[node].meta["example_value"] = was.value
        kept = set(now.values())
        for graph in self._context.graphs:
            for node in reversed(graph.nodes):
                if node not in kept:
                    graph.erase_node(node)

        def follow(value: Any) -> Any:
            return map_arg(value, lambda node: now.get(node, node))

        for found, was_found in zip(self._context.found, self.found, strict=True):
            vars(found.site).update(vars(_copied(was_found.site)))
            found.lowered, found.selections = was_found.lowered, follow(was_found.selections)
            found.gemm, found.bias = follow((was_found.gemm, was_found.bias))
            found.parts = was_found.parts and Gemm(*follow(tuple(was_found.parts)))
            found.region = {now.get(node, node): phase for node, phase in was_found.region.items()}


def _copied(site: Any) -> Any:
    return dataclasses.replace(
        site, **{k: copy.copy(v) for k, v in vars(site).items() if isinstance(v, list | dict)}
    )
