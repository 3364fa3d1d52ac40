"""Counters: states that are integers or have no batch axis, and never read the other states.

A gated cell holds floating-point values for each sequence, so PyTorch steps these by itself,
beforehand. To the rest of the step they are then inputs. Loop nests take them as they are.
"""

from dataclasses import replace

import torch

from rnnfuse.scan.graph import Graph, Node, Varies, ancestry


def with_counters(graph: Graph) -> Graph:
    """The step as a kernel sees it, with its failure flags among the outputs."""
    return _moved(graph, set())


def without_counters(graph: Graph) -> Graph:
    """The same, with its counters moved from the states to the end of the inputs."""
    following = dict(zip(graph.states, graph.next_states, strict=True))
    counters = {state for state in graph.states if _may_count(state, graph)}
    while tainted := {
        state
        for state in counters
        if not counters.issuperset(following.keys() & set(ancestry([following[state]])))
    }:
        counters -= tainted
    return _moved(graph, counters if len(counters) < len(graph.states) else set())


def _moved(graph: Graph, counters: set[Node]) -> Graph:
    following = dict(zip(graph.states, graph.next_states, strict=True))
    outputs = graph.outputs + graph.failures
    for state in graph.states:
        state.varies = Varies.WITH_INPUT if state in counters else Varies.WITH_STATE
    for node in ancestry(graph.next_states + outputs, graph.draws):
        node.varies = max((operand.varies for operand in node.operands), default=node.varies)
    kept = [state for state in graph.states if state not in counters]
    return replace(
        graph,
        states=kept,
        outputs=outputs,
        next_states=[following[state] for state in kept],
        inputs=graph.inputs + [state for state in graph.states if state in counters],
    )


def _may_count(state: Node, graph: Graph) -> bool:
    if not (state.dtype.is_floating_point or state.dtype == torch.bool):
        return True
    if graph.any_batch:
        return not any(map(graph.scales, state.shape))
    return not state.shape and any(other.shape for other in graph.states)
