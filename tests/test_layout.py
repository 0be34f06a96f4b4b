"""The source stays easy to find one's way in."""

import ast
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_no_class_name_is_defined_twice():
    trees = (ast.parse(path.read_text()) for path in ROOT.glob("src/**/*.py"))
    nodes = (node for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    counts = Counter(node.name for node in nodes)
    assert counts and [name for name, count in counts.items() if count > 1] == []


def test_no_folder_has_more_than_15_modules():
    paths = (path for top in ("src", "tests", "benchmarks") for path in ROOT.glob(f"{top}/**/*.py"))
    counts = Counter(path.parent for path in paths if path.name != "__init__.py")
    # These are lists of libraries, with a file for each.
    del counts[ROOT / "src/stoker/ops/libraries"], counts[ROOT / "src/stoker/adapters"]
    assert counts and {folder: count for folder, count in counts.items() if count > 15} == {}
