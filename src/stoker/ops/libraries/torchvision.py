"""torchvision's functions. The transforms that have image rules are recorded in `ops/image`."""

import sys
from functools import partial
from typing import Any

import torch

from stoker.errors import Unsupported
from stoker.ops import op
from stoker.ops.image import augmentations, calls, transforms  # noqa: F401  (they add their records)
from stoker.ops.image.rules import BOTH, library_change
from stoker.ops.libraries.conditions import argument_is
from stoker.ops.libraries.pillow import pillow_settings
from stoker.ops.objects import objects
from stoker.ops.op import Decoding, Effect
from stoker.state.kinds import is_image

function = partial(op.function, unless=library_change)
functional = partial(function, "torchvision.transforms.functional")


def _loads_with_pillow(*_: object) -> bool:
    return bool(sys.modules["torchvision"].get_image_backend() == "PIL")


def _loader_settings() -> tuple[object, ...]:
    return sys.modules["PIL"].__version__, *pillow_settings()


_FILE = "saved(cv2.imwrite, '.jpg', pixels)"
# This comes first, as `decode_image` takes a path too.
_ENCODED = "torch.from_numpy(cv2.imencode('.{}', pixels)[1]).flatten()"
for _name, _suffix in (("decode_image", "png"), ("decode_png", "png"), ("decode_jpeg", "jpg")):
    function(
        "torchvision.io",
        _name,
        f"{_ENCODED.format(_suffix)}, torchvision.io.ImageReadMode.GRAY",
        f"{_ENCODED.format(_suffix)}, mode='RGB', apply_exif_orientation=True",
        when=lambda data=None, *_, **__: type(data) is torch.Tensor,
        decodes=True,
        traced=False,
    )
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

functional("to_tensor", "image", "floats", aliases=True, per_value=True)
functional("pil_to_tensor", "image", per_value=True)
functional("hflip vflip", "image")
functional(
    "normalize", "tensor[None], [0.5], [0.2]", "tensor[None], mean=[1], std=[2]", per_value=True
)
functional("crop", "image, 1, 2, 3, 4", "tensor, 1, 2, 2, 2", aliases=True)
functional("center_crop", "image, 4", "tensor, output_size=2", aliases=True)
functional(
    "resize",
    "image, 4, torchvision.transforms.InterpolationMode.NEAREST, None, True",
    "tensor[None], size=[4], interpolation=2, max_size=9, antialias=False",
    aliases=True,
)

# All that follows is for recorded runs alone.
function = partial(function, traced=False)
_V1, _V2 = (f"{version}.functional" for version in BOTH)


def _pillow_version() -> tuple[object, ...]:
    return (getattr(sys.modules.get("PIL"), "__version__", None),)


def moves(modules: tuple[str, ...], names: str, *examples: str, **traits: Any) -> None:
    """Many of these return their argument when there is nothing to do."""
    for module in modules:
        function(module, names, *examples, aliases=True, settings=_pillow_version, **traits)


def computes(modules: tuple[str, ...], names: str, *arguments: str) -> None:
    """Pillow works on one thread, and torch's arithmetic on several."""
    on_images = (f"image, {each}" for each in arguments)
    moves(modules, names, *on_images, when=lambda first=None, *_, **__: is_image(first))
    moves(modules, names, *(f"planes, {each}" for each in arguments), threaded=True)


_BOTH = (_V1, _V2)
_NEAREST = "interpolation=torchvision.transforms.InterpolationMode.NEAREST"
function("torchvision.io", "read_file", _FILE, effect=Effect.READ, decoding=Decoding.RAW)
function(_V1, "get_dimensions get_image_size get_image_num_channels", "image", "planes")
function(_V2, "get_dimensions get_image_size get_size get_num_channels", "image", "planes")
moves((_V2,), "horizontal_flip vertical_flip", "image", "planes")
moves((_V2,), "to_image", "image", "pixels", per_value=True)
moves((_V2,), "pil_to_tensor", "image", per_value=True)
moves(_BOTH, "to_pil_image", "planes, 'RGB'", "pixels, mode=None")
moves(_BOTH, "crop", "image, 1, 2, 3, 4", "planes, top=1, left=2, height=3, width=4")
moves((_V2,), "center_crop", "image, 4", "planes, output_size=[2, 2]")
moves(_BOTH, "five_crop", "image, 4", "planes, size=[2, 2]")
moves(
    _BOTH, "pad", "image, 2, 9, 'constant'", "planes, padding=[1, 2], fill=0, padding_mode='edge'"
)
moves(
    _BOTH, "convert_image_dtype", "planes, torch.uint8", "planes, dtype=torch.float", per_value=True
)
moves(
    (_V2,),
    "to_dtype",
    "planes, torch.uint8, True",
    "planes, dtype=torch.float, scale=False",
    per_value=True,
)
moves(
    _BOTH,
    "normalize",
    *("planes, [0.5], [0.2], False", "planes, mean=[1], std=[2], inplace=False"),
    when=argument_is(3, "inplace", False),
    per_value=True,
)
moves(
    _BOTH,
    "erase",
    *(
        "planes, 1, 1, 2, 2, torch.tensor(0), False",
        "planes, i=1, j=1, h=2, w=2, v=torch.tensor(0), inplace=False",
    ),
    when=argument_is(6, "inplace", False),
)
computes(
    (_V2,), "resize", "[4], 2, None, True", f"size=[4], {_NEAREST}, max_size=9, antialias=False"
)
computes(
    _BOTH,
    "resized_crop",
    "1, 1, 4, 4, [3, 3], 2, True",
    f"top=1, left=1, height=4, width=4, size=[3, 3], {_NEAREST}, antialias=False",
)
computes(
    _BOTH,
    "rotate",
    "30, 2, True, None, 0",
    f"angle=9, {_NEAREST}, expand=False, center=[2, 2], fill=0",
)
computes(
    _BOTH,
    "affine",
    "30, [1, 0], 1.5, [0, 0], 2, 0",
    f"angle=9, translate=[0, 1], scale=1, shear=[9, 0], {_NEAREST}, fill=0, center=[2, 2]",
)
computes(_BOTH, "adjust_brightness", "1.5", "brightness_factor=0.5")
computes(_BOTH, "adjust_contrast", "1.5", "contrast_factor=0.5")
computes(_BOTH, "adjust_saturation", "1.5", "saturation_factor=0.5")
computes(_BOTH, "adjust_sharpness", "1.5", "sharpness_factor=0.5")
computes(_BOTH, "adjust_hue", "0.1", "hue_factor=-0.1")
moves(
    (f"{BOTH[0]}._functional_pil",),
    "adjust_hue",
    "image, 0.1",
    "image, hue_factor=-0.1",
    lazily=calls.adjust_hue,
)
computes(_BOTH, "adjust_gamma", "1.5, 1", "gamma=0.5, gain=1")
computes(_BOTH, "rgb_to_grayscale", "3", "num_output_channels=1")
computes(_BOTH, "solarize", "0.5", "threshold=0.5")
computes(_BOTH, "invert autocontrast", "")
moves(_BOTH, "equalize", "image", "torch.tensor(pixels).permute(2, 0, 1)")
moves(_BOTH, "posterize", "image, 4", "image, bits=2")
moves((_V1,), "to_grayscale", "image, 3", "image, num_output_channels=1")
# These two use torch's arithmetic for PIL images too.
moves(
    _BOTH,
    "gaussian_blur",
    "image, [3, 3], [1, 1]",
    "planes, kernel_size=[3, 3], sigma=None",
    threaded=True,
)
_CORNERS = "[[0, 0], [9, 0], [9, 7], [0, 7]]"
moves(
    _BOTH,
    "perspective",
    f"image, {_CORNERS}, [[1, 0], [9, 1], [8, 7], [0, 6]], 2, 0",
    f"planes, startpoints={_CORNERS}, endpoints={_CORNERS}, {_NEAREST}, fill=0",
    threaded=True,
)

boxes = partial(function, "torchvision.ops")
boxes(
    "box_convert", "tensor[:, :4], 'xywh', 'xyxy'", "tensor[:, :4], in_fmt='xyxy', out_fmt='xyxy'"
)
boxes("box_area", "tensor[:, :4]")
boxes("clip_boxes_to_image", "tensor[:, :4], (1, 1)")
boxes("masks_to_boxes", "planes > 0.5")


def _split(tensor: Any) -> tuple[object, ...]:
    if tensor.requires_grad or not tensor.is_cpu:
        raise Unsupported("a tv_tensor needs gradients, or is on a GPU")
    return tensor.as_subclass(torch.Tensor), dict(vars(tensor))


def _join(cls: Any, parts: Any) -> Any:
    tensor = parts[0].as_subclass(cls)
    vars(tensor).update(parts[1])
    return tensor


TV_TENSOR = objects("torchvision.tv_tensors.TVTensor", split=_split, join=_join)
tv_tensor = partial(function, "torchvision.tv_tensors", aliases=True)
_BOXES = "tensor[:, :4], format='XYXY', canvas_size=(8, 10)"
_MASK = "torchvision.tv_tensors.Mask(planes)"
tv_tensor("Image Mask", "planes", "image, dtype=torch.float")
tv_tensor("Video", "planes[None], dtype=torch.float")
tv_tensor("BoundingBoxes", f"{_BOXES}, dtype=torch.float")
op.attribute(TV_TENSOR, "shape ndim dtype device data", _MASK)
op.attribute(TV_TENSOR, "format canvas_size", f"torchvision.tv_tensors.BoundingBoxes({_BOXES})")
tv_method = partial(op.method, TV_TENSOR, aliases=True, unless=library_change)
tv_method("float long int bool byte clone contiguous numpy tolist dim numel __len__", _MASK)
tv_method("size squeeze unsqueeze __getitem__", f"{_MASK}, 0")
tv_method("permute", f"{_MASK}, *(1, 2, 0)")
tv_method("to", f"{_MASK}, torch.long", when=lambda _, dtype=None: isinstance(dtype, torch.dtype))
tv_method("as_subclass", f"{_MASK}, torch.Tensor")
