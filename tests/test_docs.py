"""The manual's links lead somewhere, and its examples run."""

import re
from pathlib import Path

import pytest
import torch
from media import run_page
from support import vision
from torchvision import datasets, transforms

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
# These need files or a cluster, so the tests of their features run them.
RUN_ELSEWHERE = ("video.md", "dicom.md", "ray.md")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        assert not anchor or anchor in anchors(path), f"{target}#{anchor}"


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
