"""OpenCV. Its functions write to `dst` if they are given one, so no example may reach that far."""

import sys
from functools import partial

from stoker.ops import op
from stoker.ops.op import Effect

function = partial(op.function, "cv2", settings=lambda: (sys.modules["cv2"].useOptimized(),))

_FILE = "saved(cv2.imwrite, '.png', pixels)"
function("imread", f"{_FILE}, 0", f"{_FILE}, flags=cv2.IMREAD_COLOR", effect=Effect.READ)

# Geometry
_WARP = "flags=cv2.INTER_NEAREST, borderMode=cv2.BORDER_CONSTANT, borderValue=9"
function("resize", "pixels, (5, 4)", "grey, dsize=None, fx=2, fy=1, interpolation=cv2.INTER_AREA")
function("flip", "pixels, 1", "grey, flipCode=0")
function("rotate", "pixels, cv2.ROTATE_180", "grey, rotateCode=cv2.ROTATE_90_CLOCKWISE")
function("transpose pyrDown pyrUp", "pixels")
function("warpAffine", f"pixels, numpy.eye(2, 3), (5, 4), {_WARP}")
function("warpPerspective", f"pixels, numpy.eye(3), (5, 4), {_WARP}")
function("getRotationMatrix2D", "(number, 4), 30, 1")
function(
    "copyMakeBorder",
    "pixels, 1, 2, 3, 4, cv2.BORDER_REFLECT",
    "grey, top=1, bottom=1, left=0, right=2, borderType=cv2.BORDER_CONSTANT, value=9",
)

# Values
function("cvtColor", "pixels, cv2.COLOR_BGR2RGB", "grey, code=cv2.COLOR_GRAY2RGB")
function("equalizeHist split bitwise_not", "grey")
function("merge", "[grey, grey]")
function("add subtract absdiff bitwise_and bitwise_or", "pixels, pixels[::-1]")
function("addWeighted", "pixels, 0.3, pixels[::-1], 0.7, 0")
function("convertScaleAbs", "pixels, alpha=1.5, beta=3")
function("LUT", "pixels, numpy.arange(256, dtype='u1')[::-1]")
function("inRange", "grey, 50, 200")
function("threshold", "grey, 99, 255, 0", "grey, thresh=0, maxval=1, type=cv2.THRESH_OTSU")
function("adaptiveThreshold", "grey, 255, cv2.ADAPTIVE_THRESH_MEAN_C, cv2.THRESH_BINARY, 3, 2")

# Filters
function(
    "GaussianBlur", "pixels, (3, 3), 1", "grey, ksize=(5, 5), sigmaX=1, sigmaY=2, borderType=1"
)
function("blur", "pixels, (3, 3)", "grey, ksize=(2, 2)")
function("medianBlur", "pixels, 3", "grey, ksize=5")
function("bilateralFilter", "pixels, 3, 50, 50")
function("filter2D", "pixels, -1, floats[:3, :3]")
function("Sobel", "grey, cv2.CV_32F, 1, 0, ksize=3")
function("Laplacian", "grey, cv2.CV_32F, ksize=3")
function("Canny", "grey, 50, 150")
function("erode dilate", "grey, numpy.ones((3, 3), 'u1'), iterations=2")
function("morphologyEx", "grey, cv2.MORPH_OPEN, numpy.ones((3, 3), 'u1'), iterations=2")
