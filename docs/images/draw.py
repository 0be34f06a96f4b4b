"""Draw this folder's pictures from the examples' generated data: `python docs/images/draw.py`."""

import runpy
import tempfile
from pathlib import Path

import torch
from PIL import Image, ImageDraw

from stoker.sources import DicomVolumes, VideoFrames

HERE, MARGIN, GAP = Path(__file__).parent, 90, 4


def example(name):
    return runpy.run_path(str(HERE.parents[1] / "examples" / f"{name}.py"))


def draw(name, rows):
    """`rows` maps a caption to a first column and uint8 images (N, C, H, W)."""
    height, width = (side + GAP for side in next(iter(rows.values()))[1].shape[2:])
    columns = max(first + len(images) for first, images in rows.values())
    sheet = Image.new("RGB", (MARGIN + columns * width, len(rows) * height + GAP), "white")
    for row, (caption, (first, images)) in enumerate(rows.items()):
        top = GAP + row * height
        ImageDraw.Draw(sheet).text(
            (8, top + height // 2), caption, "black", anchor="lm", font_size=15
        )
        for column, image in enumerate(images.expand(-1, 3, -1, -1), first):
            tile = Image.fromarray(image.permute(1, 2, 0).numpy())
            sheet.paste(tile, (MARGIN + column * width, top))
    sheet.quantize(64).save(HERE / name, optimize=True)


with tempfile.TemporaryDirectory() as scratch:
    videos, studies = Path(scratch, "videos"), Path(scratch, "studies")
    example("frame_classifier")["make_videos"](videos, 8)
    clips = VideoFrames(videos / "ring" / "0.mp4", size=(66, 88), clip_length=4, stride=2)
    rows = {f"sample {number}": (2 * number, clip) for number, clip in enumerate(clips)}
    frames = torch.stack(list(VideoFrames(clips.paths, size=clips.size)))
    draw("video.png", {"the video": (0, frames), **rows})

    mri = example("mri_classifier")
    mri["make_studies"](studies, 2, 8)
    names, options = list(mri["SEQUENCES"]), {"size": (84, 84), "slices": 8, "window": (500, 1000)}
    volume = DicomVolumes(studies / "00001", series=names, **options)[0]
    parts = (volume[:, None] * 255).byte().split(8)
    draw("dicom.png", {name: (0, part) for name, part in zip(names, parts, strict=True)})
