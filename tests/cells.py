"""Datasets whose `__getitem__` is given as text."""

import itertools
import linecache
import textwrap

import numpy as np
import pandas as pd
import torch
from support import pixels

SERIAL = itertools.count()
SIZE = 12
TEMPLATE = """
import random, numpy as np, torch
from support import opaque
GAIN = 2
CALLS = []
def double(x):
    return x * 2
@opaque
def jitter(x):
    CALLS.append(1)
    return x + random.random()
@opaque
def scribble(x):
    x *= 2
    return x
class Written(torch.utils.data.Dataset):
    def __len__(self):
        return {size}
    @property
    def half(self):
        return self.k / 2
    @opaque
    def bump(self):
        self.k += 1
        return self.k
    def __getitem__(self, i):
{body}
"""


def written(body, **attributes):
    """As a notebook's cell would make it."""
    source = TEMPLATE.format(size=SIZE, body=textwrap.indent(textwrap.dedent(body), " " * 8))
    name, namespace = f"<cell {next(SERIAL)}>", {"__name__": "__main__"}
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    exec(compile(source, name, "exec"), namespace)
    dataset, values = (
        namespace["Written"](),
        np.random.default_rng(0).normal(0, 50, (SIZE + 5, 4, 3)),
    )
    frame = pd.DataFrame(values[:SIZE, 0], columns=list("abc")).assign(n=range(SIZE))
    vars(dataset).update(
        k=3,
        count=0,
        f64=values,
        f32=torch.tensor(values).float(),
        u8=pixels(SIZE + 5, 4, 3),
        t8=torch.from_numpy(pixels(SIZE + 5, 4, 3)),
        i64=(values * 1e3).astype(np.int64),
        lists=values[:, 0].tolist(),
        ragged=[list(range(n % 3 + 1)) for n in range(SIZE)],
        mixed=[n if n % 5 else n + 0.5 for n in range(1, SIZE + 1)],
        arrays=list(values.astype(np.float32)),
        order=np.arange(SIZE)[::-1],
        mean=np.array([1.0, 2.0, 3.0]),
        frame=frame,
        shuffled=frame.sample(frac=1, random_state=0).assign(s=list("abcdefghijkl")),
        **attributes,
    )
    return dataset
