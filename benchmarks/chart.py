"""`python -m benchmarks.chart`: draws the README's chart from the tables of docs/benchmarks.md."""

import math
import re
import statistics
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
GROUPS = {
    "Augmentation recipes": {
        "timm": "timm, RandAugment",
        "albumentations": "Albumentations",
        "paired": "Joint transforms with a mask",
        "multi-crop": "DINO's ten views",
        "photos": "ImageFolder, ImageNet recipe",
    },
    "Where the costly work is not random, or the data is in memory": {
        "volumes-monai": "MONAI volumes",
        "frames": "OpenCV frames",
        "text": "A tokenizer",
        "audio": "librosa spectrograms",
        "table": "A table in a TensorDataset",
        "mnist": "Fashion-MNIST",
    },
}
LEFT, WIDTH, ROW, LEAST, MOST = 215, 440, 22, 0.2, 400
WARM, COLD = "#d9531e", "#27557b"


def ratios_in(page):
    """The warm and the cold ratio in each row of the tables that begin with those columns."""
    found = {}
    for table in re.findall(r"^\| \w+ \| Warm \| Cold \|.*\n((?:\|.*\n)+)", page, re.MULTILINE):
        for row in table.splitlines()[1:]:
            name, warm, cold = row.split("|")[1:4]
            found[name.strip()] = [float(re.search(r"[\d.]+", each)[0]) for each in (warm, cold)]
    return found


def x_of(ratio):
    return round(LEFT + WIDTH * math.log(ratio / LEAST) / math.log(MOST / LEAST))


def text(x, y, words, **attributes):
    more = "".join(f' {name.replace("_", "-")}="{value}"' for name, value in attributes.items())
    return f'<text x="{x}" y="{y + 4}"{more}>{words}</text>'


def dot(x, y, colour, opacity=1):
    return f'<circle cx="{x}" cy="{y}" r="5" fill="{colour}" fill-opacity="{opacity}"/>'


def times(ratio):
    return f"{ratio:.{int(ratio < 10)}f}&#215;"


def draw(page):
    ratios = ratios_in(page)
    # The project's own workloads are named in backticks.
    own = {name.split("`")[1]: pair for name, pair in ratios.items() if name.startswith("`")}
    public = [pair for name, pair in ratios.items() if not name.startswith("`")]
    title = "Times as fast as torch's loader at its best settings, on two cores"
    parts = [text(12, 20, title, font_weight="bold", font_size=15)]
    parts += [dot(18, 44, WARM), text(28, 44, "Later epochs")]
    parts += [dot(138, 44, COLD), text(148, 44, "First epoch")]
    y = 74
    parts.append(text(12, y, f"{len(public)} Datasets of public projects", font_weight="bold"))
    for column, label, colour in ((0, "Later epochs", WARM), (1, "First epoch", COLD)):
        y, values = y + ROW, [pair[column] for pair in public]
        label += f", median {times(statistics.median(values))}"
        parts.append(text(LEFT - 8, y, label, text_anchor="end"))
        parts += [dot(x_of(value), y, colour, 0.55) for value in values]
    for heading, rows in GROUPS.items():
        y += ROW + 6
        parts.append(text(12, y, heading, font_weight="bold"))
        for name, label in rows.items():
            y, (warm, cold) = y + ROW, own[name]
            parts.append(text(LEFT - 8, y, label, text_anchor="end"))
            parts.append(f'<path d="M{x_of(cold)} {y}H{x_of(warm)}" stroke="#999"/>')
            parts += [dot(x_of(cold), y, COLD), dot(x_of(warm), y, WARM)]
            parts.append(text(x_of(max(warm, cold)) + 10, y, times(warm)))
    grid = []
    for tick in (1, 10, 100):
        grid.append(f'<path d="M{x_of(tick)} 60V{y + 12}" stroke="#ddd"/>')
        grid.append(text(x_of(tick), y + 24, f"{tick}&#215;", text_anchor="middle"))
    size = f'viewBox="0 0 700 {y + 40}" width="700"'
    style = 'font-family="sans-serif" font-size="13" fill="#222"'
    ground = '<rect width="100%" height="100%" rx="6" fill="#fff"/>'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}>'
    return "\n".join([head, ground, *grid, *parts, "</svg>\n"])


if __name__ == "__main__":
    page = (DOCS / "benchmarks.md").read_text(encoding="utf-8")
    (DOCS / "images" / "speed.svg").write_text(draw(page))
