"""Groups that fail although each member is cleared: the fault is between the nodes."""

from .case import CONFIRMATIONS, Case
from .evidence import Group
from .layouts import crossings, parts


def narrower(case: Case, group: Group) -> list[Group]:
    """Parts of the group that have yet to pass, in the order in which to try them."""
    evidence, nodes = case.evidence, sorted(group)
    larger = [group - quarter for quarter in parts(nodes, 4)]
    return [
        part
        for part in (*crossings(nodes), *larger)
        if evidence.width <= len(part) < len(group)
        and evidence.passes_around(part) < evidence.repeats
        and not (evidence.perf and part in evidence.ran and part not in evidence.passes)
    ]


def unconfirmed(case: Case, group: Group) -> list[Group]:
    """What must run again to tell a link from a node that fails only sometimes."""
    evidence = case.evidence
    if group in evidence.passes:
        return []
    again = [group] if evidence.failures[group] < CONFIRMATIONS else []
    for node in sorted(group):
        if case.clean_runs(node) < CONFIRMATIONS:
            again.append(min(filter(case.clears, evidence.passed_in[node]), key=len))
    return again


def confirmed(case: Case) -> list[Group]:
    return [
        group
        for group in case.joint
        if group not in case.evidence.passes
        and case.evidence.failures[group] >= CONFIRMATIONS
        and not narrower(case, group)
    ]
