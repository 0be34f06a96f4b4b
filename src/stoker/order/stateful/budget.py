"""Limits the time that goes into saving a state after every batch."""

from time import perf_counter, thread_time

_FREE_SECONDS, _TIME_SHARE = 0.25, 0.05


class SavingBudget:
    """A costly state is saved less often, and a resume then replays the batches since.

    Use it as a context manager around each saving.
    """

    def __init__(self) -> None:
        self._began, self._spent = perf_counter(), 0.0

    def allows(self) -> bool:
        return self._spent < _FREE_SECONDS + _TIME_SHARE * (perf_counter() - self._began)

    def __enter__(self) -> None:
        self._spent -= thread_time()

    def __exit__(self, *_: object) -> None:
        self._spent += thread_time()
