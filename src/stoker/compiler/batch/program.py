"""A trace with nothing unknown in it, as writers of whole batches."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from stoker.compiler import graph as t
from stoker.compiler.batch.columns import ColumnWriter, writer_for
from stoker.compiler.batch.pictures import Picture, picture_for
from stoker.compiler.batch.values import Values
from stoker.compiler.dataset_plan import Fill, Indices, InPlace
from stoker.compiler.frontend.trace import Trace
from stoker.compiler.graph import UNKNOWN, Effect, Term
from stoker.compiler.passes.cached_reads import Prefix
from stoker.errors import FallBack, Unsupported
from stoker.ops.library import family_of

# Larger values are better made and stacked one sample at a time, while they are in the cache.
_MAX_HELD_BYTES = 64 * 1024


class BatchProgram:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self.writers: list[ColumnWriter] = []
        self.outline = self._outline(trace.result)
        # What is computed and thrown away may still raise.
        self._checks = [term for term in trace.terms if not term.users and term is not trace.result]
        needs = [*self._checks, *(term for writer in self.writers for term in writer.needs)]
        evaluated = t.needed_for(needs, stop=lambda term: term.constant)
        self.pictures = [writer.node for writer in self.writers if isinstance(writer, Picture)]
        drawing = sum(term.effect is Effect.DRAWS for term in trace.terms)
        for term in evaluated:
            lazy = term.effect is Effect.READS and type(term.op) is not Prefix
            if lazy or term.effect is Effect.DRAWS or term.name == "run" or drawing > 1:
                raise Unsupported(f"{term.site} `{term.site.text}` needs one sample at a time")
        if drawing > 1:
            raise Unsupported("more than one field is random")
        self.slow = [term for term in evaluated if _is_slow(term)]
        for term in self.slow:
            if not term.per_batch and _bytes(term.example) > _MAX_HELD_BYTES:
                raise Unsupported(f"{term.site} `{term.site.text}` has no whole-batch form")

    def _outline(self, value: Any) -> Any:
        if type(value) is not Term:
            value = Term(int, (), {}, self._trace.result.site, example=value, constant=True)
        if value.op in (t.make_tuple, t.make_list) and value.args:
            return list(map(self._outline, value.args))
        if value.op is t.make_dict and value.args:
            return dict(zip(value.args[::2], map(self._outline, value.args[1::2]), strict=True))
        if value.name == "run":
            self.writers.append(picture_for(value, self._trace))
        elif value.example is UNKNOWN:
            raise Unsupported(f"{value.site} `{value.site.text}` needs one sample at a time")
        else:
            self.writers.append(writer_for(value, self._trace.index))
        return self.writers[-1].outline

    def fill(self, fill: Fill, outs: Sequence[Any], words: int) -> None:
        values = Values(self._trace.index, fill)
        try:
            for term in self._checks:
                values.of(term)
            for writer, out in zip(self.writers, outs, strict=True):
                if out is not None:
                    writer.write(values, out, words)
        except Exception:
            # The plain path raises it, or knows better.
            raise FallBack from None

    def in_place(self, indices: Indices) -> list[InPlace | None]:
        values = Values(self._trace.index, Fill(indices, None, len(indices), [], None))
        try:
            return [writer.in_place(values) for writer in self.writers]
        except Exception:
            raise FallBack from None


def _is_slow(term: Term) -> bool:
    """Whether it is a library's work, which workers could share, and not a look-up."""
    if term.constant or not term.args:
        return False
    if term.name in ("row", "cell"):
        return False
    looked_up = term.name == "getitem" and family_of(t.example_of(term.args[0])) != "pandas"
    family = family_of(term.example)
    makes = family in ("tensor", "image", "pandas") or isinstance(term.example, np.ndarray)
    return term.effect is Effect.READS or (makes and not looked_up and term.name != "getattr")


def _bytes(value: Any) -> int:
    if family_of(value) == "image":
        return int(3 * value.height * value.width)
    return int(value.nbytes) if family_of(value) in ("array", "tensor") else 0
