"""The races and deadlocks in a block of one Cube core (0) and two vector cores (1, 2), by brute force.

It keeps, for each pipe, the set of accesses that are over before its later work. It shares no code with the
package.
"""

from collections import defaultdict

PIPES = ("S", "MTE1", "MTE2", "MTE3", "V", "M", "FIX")
IN_ORDER = ("S", "V", "M")
PEERS = {0: (1, 2), 1: (0,), 2: (0,)}


class Block:
    def __init__(self):
        self.accesses = []  # each with the numbers of those that happen before it
        self.deadlocks = set()
        self.over = defaultdict(set)  # by core and pipe
        self.issued = defaultdict(set)
        self.sets = defaultdict(list)  # by sender, receiver and id

    def drained(self, core, pipe):
        return self.over[core, pipe] | self.issued[core, pipe]

    def access(self, core, pipe, kind, address, line):
        before = self.drained(core, pipe) if pipe in IN_ORDER else set(self.over[core, pipe])
        self.issued[core, pipe].add(len(self.accesses))
        self.accesses.append((kind, address, line, before))

    def bar_all(self, cores):
        for core in cores:
            everything = set().union(*(self.drained(core, pipe) for pipe in PIPES))
            for pipe in PIPES:
                self.over[core, pipe] |= everything

    def set(self, cores, pipe, flag_id):
        for core in cores:
            for peer in PEERS[core]:
                self.sets[core, peer, flag_id].append(self.drained(core, pipe))

    def wait(self, cores, pipe, flag_id, line):
        for core in cores:
            for peer in PEERS[core]:
                if self.sets[peer, core, flag_id]:
                    self.over[core, pipe] |= self.sets[peer, core, flag_id].pop(0)
                else:
                    self.deadlocks.add(line)

    def races(self):
        """Return the pairs of lines that race."""
        return {
            frozenset((line, other_line))
            for number, (kind, address, line, before) in enumerate(self.accesses)
            for other, (other_kind, other_address, other_line, _) in enumerate(self.accesses[:number])
            if address == other_address and "write" in (kind, other_kind) and other not in before
        }
