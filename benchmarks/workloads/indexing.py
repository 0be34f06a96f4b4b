"""Whether indexing 1,000 videos or studies costs ten times what 100 do, in time and memory."""

from benchmarks.harness import Contender, Target, Workload

SMALL, LARGE = 100, 1000
# How far over linear still counts as noise.
SLACK, SLACK_BYTES = 1.25, 10_000_000


class Indexer:
    """An epoch builds the indexes, and holds them all."""

    def __init__(self, build, times):
        self.build, self.times = build, times

    def __iter__(self):
        yield [self.build() for _ in range(self.times)]


def indexing(builder):
    """`builder(count)` gives a function that indexes that many. Linear means equal contenders."""
    small, large, times = builder(SMALL), builder(LARGE), LARGE // SMALL
    peer = f"{times} indexes of {SMALL}"
    contenders = [
        Contender("stoker", lambda: Indexer(large, 1)),
        Contender(peer, lambda: Indexer(small, times)),
    ]
    budget = ("stoker", peer, SLACK_BYTES)
    return Workload(
        contenders, [Target("stoker", peer, 1 / SLACK)], samples=LARGE, memory_budget=budget
    )
