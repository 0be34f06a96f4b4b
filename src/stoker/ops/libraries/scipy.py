"""SciPy's readers, and its filters of images and signals."""

from functools import partial

from stoker.ops import op
from stoker.ops.libraries.conditions import is_file
from stoker.ops.op import Effect

function = partial(op.function, traced=False)

# No example may show `mmap`: with it, the result is a map of the file, and not a copy.
op.function(
    "scipy.io.wavfile",
    "read",
    "saved(scipy.io.wavfile.write, '.wav', 8000, row)",
    "saved(scipy.io.wavfile.write, '.wav', 8000, ints.astype('i2'))",
    effect=Effect.READ,
)
_MAT = "saved(write_mat, '.mat', {'a': floats})"
function(
    "scipy.io",
    "loadmat",
    f"{_MAT}, squeeze_me=True, struct_as_record=True, mat_dtype=True, chars_as_strings=True",
    f"{_MAT}, variable_names=['a'], simplify_cells=True, verify_compressed_data_integrity=False",
    effect=Effect.READ,
    when=is_file,
)

# In ndimage, no example may reach `output`.
ndimage = partial(function, "scipy.ndimage")
_EDGE = "mode='constant', cval=1"
_SPLINE = f"order=1, {_EDGE}, prefilter=False"
ndimage("zoom", "floats, 2", f"input=floats, zoom=(1, 2), {_SPLINE}, grid_mode=False")
ndimage("shift", "floats, 1", f"input=floats, shift=(1, 0.5), {_SPLINE}")
ndimage(
    "rotate",
    *("floats, 30, (1, 0), False", f"input=floats, angle=9, axes=(0, 1), reshape=True, {_SPLINE}"),
)
ndimage(
    "affine_transform",
    "floats, numpy.eye(2), 1, (3, 3)",
    f"floats, matrix=numpy.eye(2), offset=0.5, output_shape=None, {_SPLINE}",
)
ndimage("map_coordinates", "row, [[0.5]]", f"row, coordinates=[[1.5]], {_SPLINE}")
_GAUSSIAN = f"sigma=1, order=0, {_EDGE}, truncate=2, radius=None"
ndimage("gaussian_filter", "floats, 1, 0", f"input=floats, {_GAUSSIAN}, axes=(0,)")
ndimage("gaussian_filter1d", "floats, 1, 0, 0", f"input=floats, {_GAUSSIAN}, axis=0")
ndimage("gaussian_laplace gaussian_gradient_magnitude", "floats, 1", f"floats, sigma=1, {_EDGE}")
ndimage("uniform_filter", "floats, 3", f"floats, size=2, {_EDGE}, origin=0")
ndimage(
    "uniform_filter1d maximum_filter1d minimum_filter1d",
    *("floats, 3, 0", f"floats, size=2, axis=1, {_EDGE}"),
)
ndimage(
    "median_filter maximum_filter minimum_filter grey_dilation grey_erosion grey_opening "
    "grey_closing",
    *("floats, 3", f"floats, size=2, footprint=None, {_EDGE}, origin=0"),
)
ndimage("convolve correlate", "row, [1, 2]", f"row, weights=[1, 2], {_EDGE}, origin=0")
ndimage("convolve1d correlate1d", "floats, [1, 2], 0", f"floats, weights=[1, 2], axis=1, {_EDGE}")
ndimage("sobel prewitt", "floats, 0", f"floats, axis=1, {_EDGE}")
ndimage("laplace", f"floats, {_EDGE}")
ndimage(
    "binary_dilation binary_erosion binary_opening binary_closing",
    *(
        "mask, None, 2",
        "mask, structure=numpy.ones((3, 3)), iterations=1, mask=None, border_value=1",
    ),
)
ndimage("binary_fill_holes label", "mask, None", "mask, structure=numpy.ones((3, 3))")
ndimage("generate_binary_structure", "2, 1", "rank=3, connectivity=2")
ndimage(
    "distance_transform_edt",
    *("mask, 2", "mask, sampling=(1, 2), return_distances=True, return_indices=True"),
)
ndimage("find_objects", "ints, 3", "ints, max_label=2")
ndimage("center_of_mass sum_labels mean", "floats, ints, 1", "floats, labels=ints, index=[1, 2]")

# Designs and filters that solve equations or take dot products go through BLAS.
signal = partial(function, "scipy.signal", threaded=True)
signal(
    "butter",  # its `output` is the name of a form
    "2, 0.2, 'low', False, 'sos'",
    "N=2, Wn=9, btype='high', analog=False, output='ba', fs=99",
)
signal("iirnotch", "50, 30, 500", "w0=50, Q=30, fs=500")
signal("firwin", "9, 0.2", "numtaps=9, cutoff=9, window='hamming', pass_zero=False, fs=99")
signal("get_window", "'hann', count, False", "window='hann', Nx=8, fftbins=True", threaded=False)
_FILTER = "[1, 0.5], [1, 0.2]"
_PADDING = "axis=0, padtype='even', padlen=3"
signal("lfilter", f"{_FILTER}, wave, 0", f"{_FILTER}, x=wave, axis=-1")
signal("filtfilt", f"{_FILTER}, wave, 0", f"{_FILTER}, x=wave, {_PADDING}")
_SECTIONS = "numpy.array([[1, 0.5, 0, 1, 0.2, 0]])"
signal("sosfilt", f"{_SECTIONS}, wave, 0", f"{_SECTIONS}, x=wave, axis=-1")
signal("sosfiltfilt", f"{_SECTIONS}, wave, 0", f"{_SECTIONS}, x=wave, {_PADDING}")
signal(
    "savgol_filter",
    "wave, 5, 2",
    "wave, window_length=5, polyorder=2, deriv=1, axis=0, mode='wrap'",
)
signal("medfilt medfilt2d", "floats, 3", "floats, kernel_size=3", threaded=False)
signal("resample", "wave, 99", "x=wave, num=99, axis=0, window=None", threaded=False)
signal(
    "resample_poly", "wave, 2, 3, 0", "x=wave, up=1, down=1, axis=0, window='hann', padtype='line'"
)
signal("decimate", "wave, 2", "x=wave, q=2, n=None, ftype='fir', axis=0, zero_phase=True")
signal("detrend", "floats, 0, 'constant'", "floats, axis=1, type='linear'")
signal("hilbert", "row, 8", "floats, N=None, axis=0", threaded=False)
# With `method="auto"`, the choice rests on the sizes and on no timing.
signal("convolve correlate", "wave, row, 'same'", "wave, row, mode='valid', method='fft'")
signal("fftconvolve", "wave, row, 'same'", "wave, row, mode='valid', axes=0", threaded=False)
signal(
    "convolve2d correlate2d", "floats, ints, 'same'", "floats, ints, mode='full', boundary='symm'"
)
_SEGMENTS = "fs=99, window='hann', nperseg=64, noverlap=8, nfft=64, detrend=False, axis=-1"
_SPECTRUM = f"x=wave, {_SEGMENTS}, return_onesided=True, scaling='spectrum'"
signal("stft", "wave, 99, 'hann', 64, 8", f"{_SPECTRUM}, boundary=None, padded=False")
signal("spectrogram", "wave, 99, 'hann', 64, 8", f"{_SPECTRUM}, mode='magnitude'")
signal("welch", "wave, 99, 'hann', 64, 8", f"{_SPECTRUM}, average='median'")
signal(
    "find_peaks",
    "wave, height=0, threshold=None, distance=5, prominence=0.1, width=1",
    threaded=False,
)

# The functions of `scipy.fft` are dispatchers, which the table cannot find.
function("scipy.fftpack", "dct idct", "floats, 2", "floats, type=2, n=4, axis=0, norm='ortho'")
function("scipy.fftpack", "fft ifft", "floats, 8, 0", "floats, n=4, axis=1")
function("scipy.special", "softmax log_softmax", "floats, 0", "floats, axis=1")
function("scipy.special", "expit logit", "floats")
