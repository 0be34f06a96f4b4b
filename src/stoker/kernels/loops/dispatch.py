"""Makes a batch's kernel calls. Any number of threads may run it, and each takes the next part."""

import numpy as np

from stoker.kernels import layout as at
from stoker.kernels.loops.intrinsics import call_kernel, fetch_add, pointer


def dispatch(job_at: int) -> int:
    job = pointer(job_at, np.int64)
    parts = job[at.JOB_PARTS]
    for _ in range(parts):
        part = fetch_add(job_at + 8 * at.JOB_NEXT, 1)
        if part >= parts:
            break
        for call in range(job[at.JOB_CALLS]):
            field = at.JOB_FIELDS + call * at.CALL_FIELDS
            kernel, count, arguments = job[field], job[field + 1], job_at + 8 * (field + 2)
            if call_kernel(kernel, arguments, count * part // parts, count * (part + 1) // parts):
                job[at.JOB_STATUS] = 1
    return 0
