"""Makes a batch's kernel calls. Any number of threads may run it: each takes the next part."""

import numpy as np

from stoker.kernels import layout as at
from stoker.kernels.loops.intrinsics import call_kernel, fetch_add, pointer


def team(order_at: int) -> int:
    order = pointer(order_at, np.int64)
    parts = order[at.TEAM_PARTS]
    for _ in range(parts):
        part = fetch_add(order_at + 8 * at.TEAM_NEXT, 1)
        if part >= parts:
            break
        for call in range(order[at.TEAM_CALLS]):
            field = at.TEAM_FIELDS + call * at.CALL_FIELDS
            kernel, count, arguments = order[field], order[field + 1], order_at + 8 * (field + 2)
            if call_kernel(kernel, arguments, count * part // parts, count * (part + 1) // parts):
                order[at.TEAM_STATUS] = 1
    return 0
