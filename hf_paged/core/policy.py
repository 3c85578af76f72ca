"""Shares the running batch between owners. Within one owner it is first come, first served.

A group takes one *seat* of `max_running` for each of its rows. Each owner's seats are numbered from 0, by age.
Groups run in the order of their seat numbers, and are preempted in the reverse order.
"""

from collections import Counter
from collections.abc import Hashable, Iterable

from hf_paged.core.types import SequenceGroup


def seat_numbers(running: list[SequenceGroup]) -> dict[SequenceGroup, int]:
    seats: Counter[Hashable] = Counter()
    result = {}
    for group in running:
        result[group] = seats[group.owner]
        seats[group.owner] += len(group.rows)
    return result


def taken_seats(running: list[SequenceGroup], max_running: int) -> list[int]:
    """The number of each taken seat, in ascending order."""
    seats = (number for group, number in seat_numbers(running).items() for _ in group.rows)
    return sorted(seats)[:max_running]


def next_owner(waiting: Iterable[Hashable], seats: Counter[Hashable]) -> Hashable:
    """The owner with the fewest seats. Of equals, the first."""
    seated = []
    for owner in waiting:
        if not seats[owner]:
            return owner
        seated.append(owner)
    return min(seated, key=seats.__getitem__)


def chunk_limit(budget: int) -> int:
    """The longest chunk while other owners have work. A long prompt leaves them half of a step's tokens."""
    return (budget + 1) // 2
