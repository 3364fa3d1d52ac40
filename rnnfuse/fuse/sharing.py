"""Which of a step's tensors share memory. `scan` gives each its own, which a write could show."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor, fx

from rnnfuse.scan.capture.dynamo import Found


class Sharing(NamedTuple):
    """States and outputs are given by their places."""

    unread: frozenset[int]  # the states that the step does not read
    unchanged: frozenset[int]  # those that it returns as they came
    shared: frozenset[int]  # the next states that share memory with anything else
    entangled: frozenset[int]  # those that share it other than by being one tensor with another
    delays: int  # how many next states are other states of the step before
    first_state: tuple[int, ...]  # for each next state, the first that is the same tensor
    first_output: tuple[int, ...]  # likewise
    state_of_output: tuple[int | None, ...]  # the next state that each output is
    gathers_old_state: bool  # whether an output shares memory with a state of the step before
    gathers_view: bool  # or with an input, with a weight, or partly with another output


class _View(NamedTuple):
    memory: int
    tensor: int  # `h.detach()` has the memory of `h`, and is another tensor


_known: WeakKeyDictionary[object, Sharing] = WeakKeyDictionary()


def of(found: Found) -> Sharing:
    if (sharing := _known.get(found.captured)) is None:
        sharing = _known[found.captured] = _work_out(found)
    return sharing


def _work_out(found: Found) -> Sharing:
    nodes = found.captured.nodes()
    # The step is given a view of each state, and a view of each of its results is returned.
    states = [_view(next(filter(_is_tensor, node.users))) for node in nodes.states]
    following, outputs = (
        [_view(node.all_input_nodes[0]) for node in results]
        for results in (nodes.next_states, nodes.outputs)
    )
    old = {view.memory for view in states}
    outside = {_view(node).memory for node in nodes.others if _is_tensor(node)}
    made = following + outputs
    unchanged = {k for k, view in enumerate(following) if view == states[k]}

    def overlaps(view: _View, views: list[_View]) -> bool:
        return any(other.memory == view.memory and other != view for other in views)

    entangled = {
        k
        for k, view in enumerate(following)
        if k not in unchanged and (view.memory in old | outside or overlaps(view, made))
    }
    constant = outside | {states[k].memory for k in unchanged}
    gathers_old_state = any(y.memory in old for y in outputs)
    of_states = {y for y in outputs if y.memory in old | {view.memory for view in following}}
    is_gathered_again = gathers_old_state and len(of_states) > 1  # perhaps, by the next step
    return Sharing(
        unread=frozenset(k for k, node in enumerate(nodes.states) if _is_unread(node)),
        unchanged=frozenset(unchanged),
        shared=frozenset(entangled | {k for k, v in enumerate(following) if made.count(v) > 1}),
        entangled=frozenset(entangled),
        delays=sum(view.memory in old for view in following) - len(unchanged),
        first_state=tuple(map(following.index, following)),
        first_output=tuple(map(outputs.index, outputs)),
        state_of_output=tuple(following.index(y) if y in following else None for y in outputs),
        gathers_old_state=gathers_old_state,
        gathers_view=is_gathered_again
        or any(y.memory in constant or overlaps(y, outputs) for y in outputs),
    )


def _is_tensor(node: fx.Node) -> bool:
    return isinstance(node.meta.get("example_value"), Tensor)


def _view(node: fx.Node) -> _View:
    fake = node.meta["example_value"]
    return _View(id(fake.untyped_storage()), id(fake))


def _is_unread(state: fx.Node) -> bool:
    readers = [reader for view in state.users if _is_tensor(view) for reader in view.users]
    return all(reader.op == "output" or reader.target == "size" for reader in readers)
