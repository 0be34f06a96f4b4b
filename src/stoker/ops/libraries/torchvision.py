"""torchvision's functions. The transforms that have image rules are recorded in `ops/image`."""

import sys
from functools import partial

from stoker.ops import op
from stoker.ops.image import augmentations, transforms  # noqa: F401  (they add their records)
from stoker.ops.image.rules import BOTH, library_change
from stoker.ops.libraries.pillow import pillow_settings
from stoker.ops.op import Decoding, Effect

function = partial(op.function, unless=library_change)
functional = partial(function, "torchvision.transforms.functional")


def _loads_with_pillow(*_: object) -> bool:
    return bool(sys.modules["torchvision"].get_image_backend() == "PIL")


def _loader_settings() -> tuple[object, ...]:
    return sys.modules["PIL"].__version__, *pillow_settings()


_FILE = "saved(cv2.imwrite, '.jpg', pixels)"
function(
    "torchvision.io",
    "read_image decode_image",
    f"{_FILE}, torchvision.io.ImageReadMode.GRAY, True",
    f"{_FILE}, mode=torchvision.io.ImageReadMode.RGB, apply_exif_orientation=False",
    effect=Effect.READ,
)
loader = partial(
    function,
    "torchvision.datasets.folder",
    effect=Effect.READ,
    decoding=Decoding.RGB_IMAGE,
    settings=_loader_settings,
)
[PIL_LOADER] = loader("pil_loader", _FILE)
loader("default_loader", _FILE, when=_loads_with_pillow)

_FROM_ARRAY = {"aliases": True, "from_array": True}
function("torchvision.utils", "_Image_fromarray", "grey, 'L'", "grey, mode='L'", **_FROM_ARRAY)
for _version in BOTH:
    op.transform(_version, "ToPILImage", "", "mode='RGB'", **_FROM_ARRAY)

functional("to_tensor", "image", "floats", aliases=True)
functional("pil_to_tensor hflip vflip", "image")
functional("normalize", "tensor[None], [0.5], [0.2]", "tensor[None], mean=[1], std=[2]")
functional("crop", "image, 1, 2, 3, 4", "tensor, 1, 2, 2, 2", aliases=True)
functional("center_crop", "image, 4", "tensor, output_size=2", aliases=True)
functional(
    "resize",
    "image, 4, torchvision.transforms.InterpolationMode.NEAREST, None, True",
    "tensor[None], size=[4], interpolation=2, max_size=9, antialias=False",
    aliases=True,
)
