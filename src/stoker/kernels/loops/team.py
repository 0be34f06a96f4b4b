"""What each OpenMP thread runs: it takes chunks of a kernel's items until none is left."""

import numpy as np

from stoker.kernels import layout as at
from stoker.kernels.loops.intrinsics import call_kernel, fetch_add, pointer


def team(order_at: int) -> int:
    order = pointer(order_at, np.int64)
    count, chunk = order[at.TEAM_COUNT], order[at.TEAM_CHUNK]
    arguments, counter = order_at + 8 * at.TEAM_ARGUMENTS, order_at + 8 * at.TEAM_NEXT
    for _ in range(count):
        start = fetch_add(counter, chunk)
        if start >= count:
            break
        if call_kernel(order[at.TEAM_KERNEL], arguments, start, min(start + chunk, count)):
            order[at.TEAM_STATUS] = 1
    return 0
