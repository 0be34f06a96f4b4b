"""scikit-image. Many of its functions return their argument when there is nothing to do."""

import sys
from functools import partial

from stoker.ops import op
from stoker.ops.image.rules import pillow_change
from stoker.ops.libraries.conditions import versions
from stoker.ops.libraries.imageio import is_one_image, reader_settings
from stoker.ops.op import Effect

function = partial(op.function, traced=False, aliases=True, settings=versions("scipy"))


def _reader_change() -> str | None:
    plugins = getattr(sys.modules.get("skimage.io.manage_plugins"), "plugin_store", None)
    if plugins and plugins["imread"] and plugins["imread"][0][0] != "imageio":
        return "scikit-image reads with another plug-in than imageio"
    return pillow_change()


_FILE = "saved(cv2.imwrite, '.png', pixels)"
reader = partial(
    function,
    "skimage.io",
    "imread",
    effect=Effect.READ,
    aliases=False,
    when=is_one_image,
    unless=_reader_change,
    settings=reader_settings,
)
reader(_FILE, "saved(tifffile.imwrite, '.tif', pixels)")
reader(f"{_FILE}, True", f"{_FILE}, as_gray=True", threaded=True)

function(
    "skimage.util",
    "img_as_float img_as_float32 img_as_float64 img_as_ubyte img_as_uint img_as_bool",
    *("pixels", "floats, force_copy=True"),
)
function("skimage.util", "invert", "pixels")
function("skimage.util", "crop view_as_windows", "pixels, 1")

transform = partial(function, "skimage.transform")
_SAMPLING = "order=1, mode='edge', cval=0, clip=True, preserve_range=True"
_SMOOTHING = "anti_aliasing=True, anti_aliasing_sigma=None"
transform(
    "resize", "pixels, (5, 4), 0", f"image=grey, output_shape=(4, 4), {_SAMPLING}, {_SMOOTHING}"
)
transform("rescale", "grey, 2, 0", f"pixels, scale=0.5, {_SAMPLING}, {_SMOOTHING}, channel_axis=-1")
transform("rotate", "grey, 30, True", f"pixels, angle=9, resize=False, center=None, {_SAMPLING}")
transform("downscale_local_mean", "grey, (2, 2)", "grey, factors=2")

# These multiply matrices, which BLAS may share out between threads.
color = partial(function, "skimage.color")
color(
    "rgb2gray rgb2lab lab2rgb rgb2xyz rgb2ycbcr ycbcr2rgb rgb2yuv rgb2hed hed2rgb",
    "pixels / 255, channel_axis=-1",
    threaded=True,
)
color("rgb2hsv hsv2rgb gray2rgb", "pixels / 255, channel_axis=-1")
color("rgba2rgb", "floats.reshape(2, 3, 4)")

filters = partial(function, "skimage.filters")
filters(
    "gaussian",
    "grey, 1",
    "pixels, sigma=2, mode='reflect', cval=0, preserve_range=True, truncate=2, channel_axis=-1",
)
filters("median", "grey, numpy.ones((3, 3))", "grey, footprint=None, mode='reflect'")
filters("sobel scharr prewitt laplace", "grey")
filters("threshold_otsu", "grey, 64", "grey, nbins=64")
filters(
    "unsharp_mask", "grey, 1, 2", "pixels, radius=1, amount=1, preserve_range=True, channel_axis=2"
)

exposure = partial(function, "skimage.exposure")
exposure("rescale_intensity", "grey, 'image', (0, 1)", "grey, in_range=(9, 99), out_range='uint8'")
exposure("equalize_hist", "grey, 64", "grey, nbins=64, mask=None")
exposure("equalize_adapthist", "grey, 4", "grey, kernel_size=4, clip_limit=0.03, nbins=64")
exposure("adjust_gamma", "grey, 2, 1", "grey, gamma=0.5, gain=1")
exposure("adjust_log", "grey, 1", "grey, gain=1")
exposure("match_histograms", "pixels, pixels // 2, channel_axis=-1")

function("skimage.measure", "label", "mask, background=0, return_num=True, connectivity=1")
morphology = partial(function, "skimage.morphology")
morphology("disk ball diamond", "count")
morphology("dilation erosion opening closing", "grey, numpy.ones((3, 3))", "mask, footprint=None")
function(
    "skimage.segmentation", "find_boundaries", "ints, connectivity=1, mode='inner', background=0"
)
