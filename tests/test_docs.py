"""The manual's links lead somewhere, its examples run, and it keeps to words that users know."""

import re
from pathlib import Path

import pytest
import torch
from media import run_page
from support import vision
from torchvision import datasets, transforms

import stoker

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
USERS_PAGES = [
    page
    for page in PAGES
    if page.parent.name != "internals" and page.name not in ("architecture.md", "development.md")
]
# These need files, so the tests of their features run them.
RUN_ELSEWHERE = ("video.md", "dicom.md")
JARGON = re.compile(
    r"\b(?:plain path|opaque|as it is|no rule covers|declar\w+ [\w ]{1,30} frozen"
    r"|(?:random|random number|RNG|Stoker's) streams?|streams? of random)\b",
    re.IGNORECASE,
)
# Values that programs use: those of `explain().steps`, and the names of some benchmarks.
VALUES = re.compile(r'`(?:"opaque"|"as it is, per sample"|opaque-\d+[um]s)`')


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        assert not anchor or anchor in anchors(path), f"{target}#{anchor}"


def test_quoted_explanation_is_what_is_printed():
    quoted = re.search(r"```text\n(.*?)\n```", (ROOT / "docs/compiled.md").read_text(), re.DOTALL)
    loader = stoker.DataLoader(vision(datasets.MNIST, transforms.ToTensor(), count=200), 64)
    assert str(loader.explain()).startswith(quoted[1])


def jargon_in(text):
    return JARGON.findall(" ".join(VALUES.sub("", text).split()))


@pytest.mark.parametrize("page", USERS_PAGES, ids=lambda page: page.name)
def test_users_pages_have_no_jargon(page):
    assert jargon_in(page.read_text()) == []


@pytest.mark.parametrize(
    "phrase",
    [
        "Plain\npath",
        "opaque",
        "as it is",
        "no rule covers",
        "declares the data frozen",
        "Stoker's stream",
        "random stream",
    ],
)
def test_jargon_is_found(phrase):
    text = f'`"opaque"` is a value, a CUDA stream is a term, and `{phrase}` is neither.'
    assert jargon_in(text) == [phrase.replace("\n", " ")]


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if "```python" in page.read_text() and page.name not in RUN_ELSEWHERE],
    ids=lambda page: page.name,
)
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(14 * 18, 10))
    dataset = vision(datasets.MNIST, transforms.ToTensor(), count=200)
    run_page(
        page, dataset=dataset, model=model, step=lambda batch: model(batch[0]).sum().backward()
    )
