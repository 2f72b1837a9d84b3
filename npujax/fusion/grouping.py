"""Decides which ops of a function share a kernel, as the compiler's pass `hfusion-fuse-ops` does.

Each op starts as a cluster of its own. Producers then merge with their consumers, where the fusion kind
allows it and no cycle results. Last, independent clusters merge (horizontal fusion). The outcome depends on
the order of the merges, so they are tried in the compiler's order.
"""

from __future__ import annotations

import graphlib
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from npujax.fusion.introsort import introsorted
from npujax.fusion.patterns import ELEMENTWISE, IMPORTANT, REDUCES, Pattern, has_dynamic_operand, pattern_of
from npujax.fusion.rules import RULES, KindRules
from npujax.graph.ir import Graph, Node

Group = tuple[Node, ...]  # in program order


@dataclass(eq=False)
class _Cluster:
    """A growing group of ops, given by their numbers. The first member represents the cluster."""

    members: list[int]
    patterns: set[Pattern]
    traits: dict[str, Hashable]  # clusters that differ in a trait that both have stay apart
    pivot: Hashable  # two clusters merge horizontally only if their pivots are equal, or one is None
    depth: int = 0  # the length of the longest chain of ops that leads to a member
    consumers: dict[_Cluster, bool] = field(default_factory=dict)  # True if every edge to it may fuse
    producers: dict[_Cluster, None] = field(default_factory=dict)

    def agrees_with(self, other: _Cluster) -> bool:
        return all(self.traits.get(name, trait) == trait for name, trait in other.traits.items())


def find_groups(graph: Graph, kind: str, max_horizontal_merges: int = -1) -> list[Group]:
    """Return the groups of two or more important ops, in the order of the compiler's kernel numbers.

    `patterns` says which ops are important. `max_horizontal_merges` is the user's option
    `max_horizontal_fusion_size`, where -1 means no limit.
    """
    rules = RULES[kind]
    nodes = graph.nodes
    if not rules.members:
        return []
    patterns = [pattern_of(node) for node in nodes]
    clusters = _merged_along_edges(graph, patterns, rules)
    if max_horizontal_merges:
        clusters = _merged_side_by_side(clusters, nodes, rules, max_horizontal_merges)
    return [
        tuple(nodes[number] for number in sorted(cluster.members))
        for cluster in sorted(clusters, key=lambda cluster: cluster.members[0])
        if sum(patterns[number] in IMPORTANT for number in cluster.members) > 1
        and (Pattern.MATMUL in cluster.patterns or not rules.needs_matmul)
    ]


def _singleton(number: int, node: Node, pattern: Pattern, rules: KindRules) -> _Cluster:
    traits: dict[str, Hashable] = {}
    if rules.reduces_must_agree and pattern in REDUCES and len(node.attrs["dimensions"]) == 1:
        traits["axis"] = node.attrs["dimensions"]  # which, for a last-axis reduce, also fixes the rank
    return _Cluster([number], {pattern}, traits, rules.pivot(node))


def _edges(graph: Graph) -> list[tuple[int, int]]:
    """Return (producer, consumer) for each use, latest use first. The return counts as one more op."""
    consumers: dict[object, list[int]] = {value: [] for value in graph.values()}
    for number, operands in enumerate((*(node.operands for node in graph.nodes), graph.results)):
        for value in operands:
            consumers[value].append(number)
    return [
        (number, consumer)
        for number, node in enumerate(graph.nodes)
        for value in node.results
        for consumer in reversed(consumers[value])
    ]


def _merged_along_edges(graph: Graph, patterns: Sequence[Pattern], rules: KindRules) -> list[_Cluster]:
    """Return the clusters after merging producers with consumers, the shallowest consumers first."""
    nodes = graph.nodes
    edges = _edges(graph)
    cluster_of = [_singleton(number, node, patterns[number], rules) for number, node in enumerate(nodes)]
    depths = [0] * (len(nodes) + 1)
    for source, target in edges:
        depths[target] = max(depths[target], depths[source] + 1)
        if target < len(nodes):
            cluster_of[source].consumers[cluster_of[target]] = rules.fuses(patterns[source], patterns[target])
            cluster_of[target].producers[cluster_of[source]] = None
            cluster_of[target].depth = depths[target]
    barred = {n for n, node in enumerate(nodes) if rules.static_only and has_dynamic_operand(node)}
    edges = [edge for edge in edges if edge[0] not in barred]
    for source, target in introsorted(edges, lambda edge: depths[edge[1]] * len(depths) + depths[edge[0]]):
        if (
            target < len(nodes)
            and target not in barred
            and _may_append(cluster_of[source], cluster_of[target], rules)
        ):
            kept, absorbed = _merge(cluster_of[source], cluster_of[target])
            _take_over_edges(kept, absorbed)
            for number in absorbed.members:
                cluster_of[number] = kept
    return list(dict.fromkeys(cluster_of))


def _may_append(producer: _Cluster, consumer: _Cluster, rules: KindRules) -> bool:
    """Whether the rules let the two clusters merge, and merging them makes no cycle."""
    if not producer.consumers.get(consumer) or not producer.agrees_with(consumer):
        return False
    if rules.elementwise_tail_only and not (
        consumer.patterns <= ELEMENTWISE and producer.patterns <= ELEMENTWISE | {Pattern.MATMUL}
    ):
        return False
    # Searching from both ends in step costs no more than the cheaper search, which keeps long graphs linear.
    forward = _detours(producer, consumer, forward=True)
    backward = _detours(consumer, producer, forward=False)
    return not any(a or b for a, b in zip(forward, backward, strict=False))


def _detours(start: _Cluster, goal: _Cluster, forward: bool) -> Iterator[bool]:
    """Search from `start`, and yield for each edge whether it reaches `goal` through a third cluster.

    If one does, merging `start` with `goal` would put that third cluster on a cycle.
    """
    pending = [start]
    seen = {start, goal}
    while pending:
        cluster = pending.pop()
        neighbours = cluster.consumers if forward else cluster.producers
        for neighbour in neighbours:
            yield neighbour is goal and cluster is not start
            # Edges are taken in order of depth, so nothing deeper than the goal has merged or leads to it.
            if neighbour not in seen and not (forward and neighbour.depth > goal.depth):
                seen.add(neighbour)
                pending.append(neighbour)


def _merge(first: _Cluster, second: _Cluster) -> tuple[_Cluster, _Cluster]:
    """Merge the smaller cluster into the larger, and return (kept, absorbed)."""
    kept, absorbed = (second, first) if len(second.members) > len(first.members) else (first, second)
    kept.members += absorbed.members
    kept.patterns |= absorbed.patterns
    kept.traits |= absorbed.traits
    kept.pivot = absorbed.pivot or kept.pivot
    kept.depth = max(kept.depth, absorbed.depth)
    return kept, absorbed


def _take_over_edges(kept: _Cluster, absorbed: _Cluster) -> None:
    def connect(source: _Cluster, target: _Cluster, fuses: bool) -> None:
        if source is not target:
            source.consumers[target] = fuses and source.consumers.get(target, True)
            target.producers[source] = None

    for consumer, fuses in absorbed.consumers.items():
        del consumer.producers[absorbed]
        connect(kept, consumer, fuses)
    for producer in absorbed.producers:
        connect(producer, kept, producer.consumers.pop(absorbed))


def _merged_side_by_side(
    clusters: list[_Cluster], nodes: Sequence[Node], rules: KindRules, merges_left: int
) -> list[_Cluster]:
    """Merge each cluster, shallowest first, with every later one that is independent of it.

    `merges_left` counts down to 0, so a negative number means no limit. Sets of clusters are bit masks over
    `ready`: `free` has the clusters not yet merged, and `above[n]` and `below[n]` the ancestors and
    descendants of cluster n.
    """
    ready = [
        cluster
        for cluster in sorted(clusters, key=lambda cluster: cluster.members[0])
        if cluster.patterns & (IMPORTANT if len(cluster.members) > 1 else rules.alone)
    ]
    ready = introsorted(ready, lambda cluster: cluster.depth)
    ready = [cluster for cluster in ready if not has_dynamic_operand(nodes[cluster.members[0]])]
    if len(ready) < 2:
        return clusters
    order = list(graphlib.TopologicalSorter({c: c.producers for c in clusters}).static_order())
    above = _reachable(ready, ((cluster, cluster.producers) for cluster in order))
    below = _reachable(ready, ((cluster, cluster.consumers) for cluster in reversed(order)))
    free = (1 << len(ready)) - 1
    gone = set()
    while free and merges_left:
        leader = next(set_bits(free))
        free ^= 1 << leader
        cluster = ready[leader]
        up = above[leader]
        down = below[leader]
        before = free
        for number in set_bits(free & ~(up | down)):
            other = ready[number]
            same_pivot = not cluster.pivot or not other.pivot or cluster.pivot == other.pivot
            is_independent = not (up | down) >> number & 1
            if merges_left and same_pivot and cluster.agrees_with(other) and is_independent:
                cluster, absorbed = _merge(cluster, other)
                gone.add(absorbed)
                free ^= 1 << number
                up = up | above[number]
                down = down | below[number]
                merges_left = merges_left - 1
        if free != before:  # the ancestors of any merged part now reach the descendants of every part
            for number in set_bits(up & free):
                below[number] |= down
            for number in set_bits(down & free):
                above[number] |= up
    return [cluster for cluster in clusters if cluster not in gone]


def _reachable(chosen: list[_Cluster], steps: Iterable[tuple[_Cluster, Iterable[_Cluster]]]) -> list[int]:
    """Return for each cluster of `chosen` a bit mask of the chosen clusters that it reaches.

    `steps` pairs each cluster with its neighbours, and must list a cluster after all of them.
    """
    reach = {cluster: 1 << number for number, cluster in enumerate(chosen)}
    for cluster, neighbours in steps:
        bits = reach.get(cluster, 0)
        for neighbour in neighbours:
            bits |= reach[neighbour]
        reach[cluster] = bits
    return [reach[cluster] for cluster in chosen]


def set_bits(bits: int) -> Iterator[int]:
    """Yield the position of each bit that is 1, lowest first."""
    while bits:
        lowest = bits & -bits
        yield lowest.bit_length() - 1
        bits ^= lowest
