"""Shares the running batch between owners. Within one owner it is first come, first served.

A group's *priority* is the number of its owner's rows that started before it. Groups run in ascending order of that,
and are preempted in the reverse order.
"""

from collections import Counter
from collections.abc import Hashable, Iterable

from hf_paged.core.types import SequenceGroup


def priorities(running: list[SequenceGroup]) -> dict[SequenceGroup, int]:
    num_rows: Counter[Hashable] = Counter()
    result = {}
    for group in running:
        result[group] = num_rows[group.owner]
        num_rows[group.owner] += len(group.rows)
    return result


def priorities_in_batch(running: list[SequenceGroup], max_running: int) -> list[int]:
    """That of each row which fits into a step, in ascending order."""
    return sorted(priority for group, priority in priorities(running).items() for _ in group.rows)[:max_running]


def next_owner(waiting: Iterable[Hashable], num_rows: Counter[Hashable]) -> Hashable:
    """The owner with the fewest rows running. Of equals, the first."""
    busy = []
    for owner in waiting:
        if not num_rows[owner]:
            return owner
        busy.append(owner)
    return min(busy, key=num_rows.__getitem__)


def chunk_limit(budget: int) -> int:
    """The longest chunk while other owners have work. A long prompt leaves them half of a step's tokens."""
    return (budget + 1) // 2
