"""Whatever a user reads is free of the words that only Stoker's developers know."""

import ast
import inspect
import re
from pathlib import Path

import pytest
from cells import written
from support import opaque, photo_folder
from torch.utils.data import IterableDataset
from torchvision import transforms as v1

import stoker
from stoker.compiler.steps import Explanation, Step
from stoker.compiler.wording import LABELS, REASONS, reworded
from stoker.run.stats import Stats

SOURCE = Path(stoker.__file__).parent
JARGON = re.compile(
    r"\b(plain path|opaque|as it is|no rule|its rule|frozen|(?<!video )streams?(?!=)|record of"
    r"|recorded run|plan(s|ned|ning)?|handles?|kept whole|veto|drafts?|stand-ins?|kernels?"
    r"|spot.checks?|fused|whole-batch form|put off|(a|no|its|own|very|torch's|field's) draws?)\b",
    re.IGNORECASE,
)
# Strings that are not written for users.
INTERNAL = {
    "kernel {} did not link",  # this and the next are details for a report of a failed build
    "kernel {} would need {} from Numba's runtime",
    "<the runtime of a recorded run>",
    " with torch's draws",  # part of a cache key
    "no record of",  # it is searched for in a `why`
    "was run while the plan was made",  # by the graph's verifier, which only tests run
}


def strings_in(node):
    """All but docstrings. The parts of an f-string that vary become `{}`."""
    if isinstance(node, ast.JoinedStr):
        parts = (each.value if isinstance(each, ast.Constant) else "{}" for each in node.values)
        yield node.lineno, "".join(parts)
        for each in node.values:
            if not isinstance(each, ast.Constant):
                yield from strings_in(each)
    elif isinstance(node, ast.Constant) and type(node.value) is str:
        yield node.lineno, node.value
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        for child in ast.iter_child_nodes(node):
            yield from strings_in(child)


@pytest.fixture(scope="module")
def strings():
    return [
        (f"{path.relative_to(SOURCE)}:{line}", text)
        for path in sorted(SOURCE.rglob("*.py"))
        if path.name != "wording.py"
        for line, text in strings_in(ast.parse(path.read_text()))
    ]


def printed(why):
    return str(Explanation((Step("step", "random", "cached", why),), 0, "calling thread", "x"))


def test_no_message_has_jargon(strings):
    """A `why` keeps its value, so it needs an entry in `REASONS`. Reword anything else."""
    found = []
    for place, text in strings:
        is_prose = re.search(r"[a-z}] [a-z{]", text) and text not in INTERNAL
        # A sentence is a warning, an error or a note, and those are shown as they are written.
        shown = text if text.endswith(".") else reworded(LABELS.get(text, text))
        if is_prose and (word := JARGON.search(shown)):
            found.append(f"{place}: {word[0]!r} in {shown!r}")
    assert len(strings) > 1000
    assert not found, "\n".join(found)


def test_no_public_docstring_has_jargon():
    public = [stoker, Explanation, Step, Stats]
    for module in (stoker, stoker.sources):
        public += [getattr(module, name) for name in module.__all__]
    for owner in filter(inspect.isclass, list(public)):
        public += [getattr(owner, name) for name in vars(owner) if not name.startswith("_")]
    has_own = (inspect.ismodule, inspect.isclass, inspect.isfunction, inspect.isdatadescriptor)
    docs = [each.__doc__ or "" for each in public if any(test(each) for test in has_own)]
    assert stoker.DataLoader.explain.__doc__ in docs
    found = [line.strip() for doc in docs for line in doc.splitlines() if JARGON.search(line)]
    assert not found, "\n".join(found)


@pytest.mark.parametrize("why", REASONS)
def test_a_reason_is_printed_reworded_between_its_place_and_its_advice(why, strings):
    for part in why.split("{}"):
        assert any(part in text for _, text in strings), "The source no longer gives this reason."
    text = printed(f"data.py:7 `x = f(y)`: {why.replace('{}', 'Thing')}. Do this")
    assert f"data.py:7 `x = f(y)`: {REASONS[why].replace('{}', 'Thing')}. Do this\n" in text
    assert not JARGON.search(text)


def test_each_label_is_in_use_and_has_no_jargon(strings):
    assert set(LABELS) <= {text for _, text in strings}
    assert not JARGON.search(" | ".join(LABELS.values()))


@pytest.mark.parametrize(
    "why", ["data.py:7 `log('no rule covers it')`: it fails", "its column 'it is None' is empty"]
)
def test_what_is_quoted_from_the_user_is_not_reworded(why):
    assert why in printed(why)


def test_what_real_loaders_print_has_no_jargon(tmp_path):
    class Numbers(IterableDataset):
        def __iter__(self):
            return iter(range(5))

    photos = photo_folder(
        tmp_path, v1.Compose([v1.RandomCrop(9), v1.ToTensor(), opaque(lambda x: -x)])
    )
    cases = [
        (Numbers(), {}),
        (photos, {}),
        (photos, {"compile": False, "batch_transform": list}),
        (photos, {"rng": "torch", "cache": False}),
        (written("import time\nreturn time.gmtime(i)[5]"), {}),
        (written("return self.f64[i] if self.f64[i].sum() > 0 else -self.f64[i]"), {}),
        (written("return np.abs(self.f64[i], where=True, out=None)"), {"cache": False}),
    ]
    for dataset, arguments in cases:
        loader = stoker.DataLoader(dataset, 4, **arguments)
        before = loader.explain()
        list(loader)
        for shown in (before, loader.explain(), loader.stats()):
            assert not JARGON.search(f"{shown}\n{shown._repr_html_()}"), shown
