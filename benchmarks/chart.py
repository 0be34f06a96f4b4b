"""`python -m benchmarks.chart [RESULTS]`: draws the README's chart from a run's JSON."""

import json
import math
import sys
from pathlib import Path

from benchmarks.harness import warm

ROWS = {
    "mnist": "Fashion-MNIST",
    "cifar": "CIFAR, crop and flip",
    "table": "A table in a TensorDataset",
    "big": "Long windows, your own class",
    "photos": "ImageFolder, ImageNet recipe",
    "frames": "OpenCV frames, your own class",
    "video": "Video, with VideoFrames",
    "dicom": "DICOM, with DicomVolumes",
}
LEFT, WIDTH, TOP, ROW, DECADES = 225, 440, 44, 26, 2.6


def x_of(ratio):
    return LEFT + WIDTH * math.log10(ratio) / DECADES


def text(x, y, words, **attributes):
    more = "".join(f' {name.replace("_", "-")}="{value}"' for name, value in attributes.items())
    return f'<text x="{x:.0f}" y="{y}"{more}>{words}</text>'


def draw(workloads):
    bottom = TOP + ROW * len(ROWS)
    title = "Times as fast as torch's loader at its best settings (warm epochs, two cores)"
    parts = [text(12, 24, title, font_weight="bold")]
    for tick in (1, 10, 100):
        parts.append(f'<path d="M{x_of(tick):.0f} {TOP - 6}V{bottom}" stroke="#ccc"/>')
        parts.append(text(x_of(tick), bottom + 16, f"{tick}&#215;", text_anchor="middle"))
    for number, (name, label) in enumerate(ROWS.items()):
        seconds, y = workloads[name]["seconds"], TOP + ROW * number
        ratio = warm(seconds[workloads[name]["best_torch"]]) / warm(seconds["stoker"])
        length = x_of(ratio) - LEFT
        parts.append(text(LEFT - 8, y + 14, label, text_anchor="end"))
        parts.append(f'<rect x="{LEFT}" y="{y}" width="{length:.0f}" height="19" fill="#d9531e"/>')
        parts.append(text(LEFT + length + 6, y + 14, f"{ratio:.0f}&#215;"))
    size = f'viewBox="0 0 700 {bottom + 28}" width="700"'
    style = 'font-family="sans-serif" font-size="13" fill="#222"'
    ground = '<rect width="100%" height="100%" rx="6" fill="#fff"/>'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}>'
    return "\n".join([head, ground, *parts, "</svg>\n"])


if __name__ == "__main__":
    results = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).with_name("results.json")
    chart = draw(json.loads(results.read_text())["workloads"])
    (Path(__file__).parents[1] / "docs" / "images" / "speed.svg").write_text(chart)
