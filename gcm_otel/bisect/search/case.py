"""What the evidence proves: who is cleared, who is blamed, and which failures are unexplained."""

from collections import Counter, defaultdict
from collections.abc import Collection

from .evidence import Evidence, Group

CONFIRMATIONS = 3
"""Failures that it takes to blame a node or report a link."""
DOUBTFUL_CONFIRMATIONS = 6
"""The same for a node that has also passed, which stray failures could otherwise convict."""


class Case:
    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence
        everyone = range(len(evidence.problem.nodes))
        self.cleared = self._cleared()
        self.blamed = {
            node: proof
            for node in everyone
            if node not in self.cleared and (proof := self._proof(node))
        }
        """The failed groups that convict each node."""
        gone = self.blamed.keys() | evidence.lost
        self.pool = [node for node in everyone if node not in gone]
        # A cleared node that fails alone shows only that the command needs more than one.
        unexplained = [
            group
            for group in evidence.failures
            if gone.isdisjoint(group) and (len(group) > 1 or not group <= self.cleared)
        ]
        self.leads = _smallest({group - self.cleared for group in unexplained} - {frozenset()})
        """The uncleared nodes of failed groups. Each set holds a cause."""
        self.joint = [group for group in _smallest(unexplained) if group <= self.cleared]
        """Groups that failed although every member is cleared."""

    def _cleared(self) -> set[int]:
        """A failure restarts the count of passes for the members that could have caused it."""
        evidence = self.evidence
        streak: Counter[int] = Counter()
        for group, passed in evidence.verdicts:
            if passed:
                streak.update(group if self.clears(group) else ())
                continue
            doubted = [node for node in group if streak[node] < evidence.repeats]
            # Cleared nodes that always fail together show a link; only sometimes, a flaky node.
            for node in doubted or (group if group in evidence.passes else ()):
                streak[node] = 0
        return {node for node, passes in streak.items() if passes >= evidence.repeats}

    def confirmations(self, node: int) -> int:
        return DOUBTFUL_CONFIRMATIONS if self.clean_runs(node) else CONFIRMATIONS

    def clears(self, group: Group) -> bool:
        width = self.evidence.width
        return len(group) == width if self.evidence.perf else len(group) >= width

    def clean_runs(self, node: int) -> int:
        evidence = self.evidence
        return sum(evidence.passes[each] for each in evidence.passed_in[node] if self.clears(each))

    def isolating(self, node: int) -> list[Group]:
        """The small failed groups in which every other node is cleared."""
        return [
            group
            for group in self.evidence.failed_in[node]
            if len(group) < 2 * self.evidence.width and group - self.cleared == {node}
        ]

    def failures_of(self, groups: Collection[Group]) -> int:
        return sum(self.evidence.failures[group] for group in groups)

    def _proof(self, node: int) -> list[Group]:
        """It failed repeatedly, with no partner common to all, at a size at which others pass."""
        groups = self.isolating(node)
        if self.failures_of(groups) < self.confirmations(node) or Group.intersection(*groups) != {
            node
        }:
            return []
        sizes = {len(group) for group in groups}
        controlled = any(len(each) in sizes and node not in each for each in self.evidence.passes)
        return groups if controlled else []


def _smallest(groups: Collection[Group]) -> list[Group]:
    """Those that contain no other, in the nodes' order."""
    kept: dict[int, list[Group]] = defaultdict(list)
    for group in sorted(groups, key=len):
        if not any(other <= group for node in group for other in kept.get(node, ())):
            kept[min(group)].append(group)
    return sorted((group for each in kept.values() for group in each), key=sorted)
