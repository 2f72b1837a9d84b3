"""Works out the full contents of the kernel for a group of ops: its ops, its inputs and its outputs.

Besides the group, the compiler's pass `hfusion-fuse-ops` copies cheap producers into the kernel, such as
scalars and empty tensors. That changes the kernel's signature and its count of buffers.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from npujax.fusion.editing import OutlineEditor, Slot, closure, in_order
from npujax.fusion.patterns import Pattern, is_important, pattern_of
from npujax.graph.ir import Node, Value


@dataclass(frozen=True)
class KernelContents:
    slots: dict[Slot, None]  # in program order
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]


def contents_of(
    editor: OutlineEditor, group: Sequence[Slot], move_out_to_param: bool, roots: Sequence[Slot] | None = None
) -> KernelContents:
    """Return the contents of a group's kernel.

    An output is a result that is used outside the kernel. The search for outputs starts at `roots`, or at
    the whole group if that is None, and goes on through their users inside the kernel, breadth first. The
    outputs come in the order in which they are found.
    """
    members = dict.fromkeys(group)
    with_producers = _with_cheap_producers(editor, members, move_out_to_param)
    slots = dict.fromkeys(in_order(with_producers | _rank_0_followers(editor, members)))
    operands = (value for slot in slots for value in slot.node.operands)
    inputs = dict.fromkeys(value for value in operands if editor.producer(value) not in slots)

    def users_inside(slot: Slot) -> list[Slot]:
        return [user for user in editor.users(slot) if user in slots]

    def is_used_outside(value: Value) -> bool:
        return any(user not in slots for user, _ in editor.uses[value])

    searched = closure(group if roots is None else roots, users_inside)
    outputs = (value for slot in searched for value in slot.node.results if is_used_outside(value))
    return KernelContents(slots, tuple(inputs), tuple(outputs))


def _is_cheap(node: Node) -> bool:
    """Whether the op is copied into each kernel that needs its result."""
    is_scalar = len(node.results) == 1 and not node.result.type.is_tensor and node.op != "func.call"
    return is_scalar or pattern_of(node) in (Pattern.EMPTY, Pattern.RANK_0)


def _with_cheap_producers(
    editor: OutlineEditor, members: Collection[Slot], move_out_to_param: bool
) -> dict[Slot, None]:
    """Return the members and the cheap producers that are copied in with them.

    With `move_out_to_param`, the empty destinations of outputs stay outside and become arguments.
    """

    def upwards(start: Collection[Slot], accepts: Callable[[Slot], bool]) -> dict[Slot, None]:
        return closure(start, lambda slot: filter(accepts, editor.producers(slot)))

    def is_copied_in(slot: Slot) -> bool:
        return slot not in members and _is_cheap(slot.node)

    def empties(slots: Collection[Slot]) -> set[Slot]:
        return {slot for slot in slots if pattern_of(slot.node) is Pattern.EMPTY}

    passed_in: set[Slot] = set()
    if move_out_to_param:
        last = [slot for slot in members if any(user not in members for user in editor.users(slot))]
        passed_in = empties(upwards(last, is_copied_in))
    found = upwards(members, lambda slot: is_copied_in(slot) and slot not in passed_in)
    # The sizes of an empty tensor are worked out inside, as far back as an important op.
    return found | upwards(
        empties(found), lambda slot: not is_important(slot.node) and slot.node.op != "func.call"
    )


def _rank_0_followers(editor: OutlineEditor, members: Collection[Slot]) -> dict[Slot, None]:
    """Return the members and the rank-0 ops after them that need nothing from outside."""
    found = dict.fromkeys(members)
    queue = list(found)
    for slot in queue:
        for user in editor.users(slot):
            if user in found or pattern_of(user.node) is not Pattern.RANK_0:
                continue
            if all(p in found or pattern_of(p.node) is Pattern.EMPTY for p in editor.producers(user)):
                found[user] = None
                queue.append(user)
    return found


def ops_feeding(editor: OutlineEditor, root: Slot, includes: Callable[[Slot, set[Slot]], bool]) -> list[Slot]:
    """Return `root` and the ops that lead to it, in program order.

    The search goes back through the producers for which `includes(producer, ops found so far)` holds.
    """
    found = {root}
    pending = [root]
    while pending:
        for producer in editor.producers(pending.pop()):
            if producer not in found and includes(producer, found):
                found.add(producer)
                pending.append(producer)
    return in_order(found)
