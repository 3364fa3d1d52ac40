"""Takes `torch.utils.checkpoint` out of a captured step. It changes no result, and a kernel chooses
for itself what it saves.
"""

from typing import Any, cast

from torch import fx


def inline_checkpoints(module: fx.GraphModule) -> None:
    """Dynamo keeps a checkpointed function as a graph of its own, which it calls."""
    graph = module.graph
    while call := next(filter(_is_checkpoint, graph.nodes), None):
        holder = call.all_input_nodes[0]
        body = cast(fx.GraphModule, module.get_submodule(str(holder.target)))
        copies = dict(zip(body.graph.find_nodes(op="placeholder"), call.args[1:], strict=True))
        with graph.inserting_before(call):
            results: Any = graph.graph_copy(body.graph, copies)
        for node in body.graph.find_nodes(op="get_attr"):
            copies[node].target = f"{holder.target}.{node.target}"
        for item in list(call.users):
            item.replace_all_uses_with(results[item.args[1]])
            graph.erase_node(item)
        graph.erase_node(call)
        graph.erase_node(holder)
        module.recompile()


def _is_checkpoint(node: fx.Node) -> bool:
    return getattr(node.target, "__name__", "") == "tag_activation_checkpoint"
