"""librosa. Its packages are lazy, so each record names the module that defines the function."""

import sys
from functools import partial

import numpy as np

from stoker.ops import op
from stoker.ops.libraries.conditions import all_of, argument_is, is_file, versions
from stoker.ops.op import Decoding, Effect

_VERSIONS = versions("scipy numba soundfile soxr resampy samplerate audioread")


def _change() -> str | None:
    fft = sys.modules.get("librosa.core.fft")
    if fft and fft.get_fftlib().__name__ not in ("scipy.fft", "numpy.fft"):
        return "librosa has been given another FFT library"
    return None


def _settings() -> tuple[object, ...]:
    fft = sys.modules.get("librosa.core.fft")
    return *_VERSIONS(), fft.get_fftlib().__name__ if fft else "scipy.fft"


function = partial(op.function, traced=False, settings=_settings, unless=_change)
audio = partial(function, "librosa.core.audio")
spectrum = partial(function, "librosa.core.spectrum")
util = partial(function, "librosa.util.utils", aliases=True)
# These multiply matrices, which BLAS may share out between threads.
feature = partial(function, "librosa.feature.spectral", threaded=True)


def _has_plain_ref(*_: object, ref: object = None, **__: object) -> bool:
    return not callable(ref) or any(
        ref is each for each in (np.max, np.amax, np.mean, np.median, np.min, max)
    )


_REF = {"when": _has_plain_ref, "calls": ("ref",)}

_WAV = "saved(soundfile.write, '.wav', wave, 8000)"
_LOAD = "sr=4000, mono=True, dtype=numpy.float32, res_type='soxr_hq'"
load = partial(audio, "load", effect=Effect.READ)
load(
    *(f"{_WAV}, {_LOAD}, offset=0.0, duration=0.1", f"{_WAV}, sr=None"),
    when=all_of(is_file, argument_is(None, "offset", 0.0, 0)),
)
# A part that starts further on may be a random crop, and each would be an entry.
load(f"{_WAV}, {_LOAD}, offset=0.05, duration=0.1", when=is_file, decoding=Decoding.RAW)
audio(
    "resample",
    "wave, orig_sr=8000, target_sr=8000",
    "y=wave, orig_sr=8000, target_sr=4000, res_type='soxr_hq', fix=True, scale=True, axis=-1",
    aliases=True,
)
audio("to_mono", "wave", "y=floats", aliases=True)
audio("get_duration", "y=wave, sr=8000")
audio("mu_compress", "wave, mu=255, quantize=True")
audio("mu_expand", "wave, mu=255, quantize=False")

_FRAMES = "n_fft=64, hop_length=16, win_length=32, window='hann', center=True"
_STFT = f"{_FRAMES}, pad_mode='reflect'"
spectrum("stft", "wave, n_fft=64", f"y=wave, {_STFT}, dtype=None")
spectrum("magphase", "floats + 1j, power=2")
_DECIBELS = ("floats, ref=numpy.max", "S=floats, ref=1.0, amin=1e-5, top_db=None")
spectrum("power_to_db amplitude_to_db", *_DECIBELS, **_REF)
spectrum("db_to_power db_to_amplitude", "floats, ref=2.0")

_MEL = "sr=8000, n_mels=8, fmin=20, fmax=4000, htk=True"
_POWER = "S=numpy.tile(row, (33, 1))"
feature(
    "melspectrogram",
    *(f"y=wave, {_STFT}, {_MEL}, power=1, norm=None, dtype='f4'", f"{_POWER}, n_mels=4"),
)
feature(
    "mfcc",
    f"y=wave, {_STFT}, {_MEL}, power=2, n_mfcc=4, dct_type=2, norm='ortho', lifter=2",
    "S=floats, n_mfcc=2",
)
feature(
    "chroma_stft", f"y=wave, sr=8000, {_STFT}, n_chroma=12, tuning=0", f"{_POWER}, tuning=0, norm=1"
)
feature("spectral_centroid spectral_bandwidth", f"y=wave, sr=8000, {_STFT}", _POWER)
feature("spectral_rolloff", f"y=wave, sr=8000, {_STFT}, roll_percent=0.9", _POWER)
feature("spectral_contrast", f"y=wave, sr=8000, {_STFT}, n_bands=2, fmin=500, quantile=0.1")
feature("spectral_flatness", f"y=wave, {_STFT}, power=2", _POWER)
_FRAMED = "frame_length=64, hop_length=16"
feature("rms", f"y=wave, {_FRAMED}, center=True, pad_mode='constant'", f"{_POWER}, frame_length=64")
feature("zero_crossing_rate", "wave", f"y=wave, {_FRAMED}, center=True", threaded=False)
function(
    "librosa.feature.utils",
    "delta",
    *("wave", "data=floats, width=3, order=2, axis=-1, mode='nearest'"),
    threaded=True,
)
function("librosa.filters", "mel", f"n_fft=64, {_MEL}, norm='slaney', dtype='f4'")

util(
    "fix_length pad_center",
    "row, size=6",
    "data=row, size=9, axis=-1, mode='constant', constant_values=1",
)
util("normalize", "row", "S=floats, norm=None, axis=1, threshold=0.1, fill=True")
util("frame", f"wave, {_FRAMED}, axis=-1")
effects = partial(function, "librosa.effects")
_SILENCE = ("wave", f"y=wave, top_db=20, ref=numpy.max, {_FRAMED}")
effects("trim", *_SILENCE, aliases=True, **_REF)
effects("split", *_SILENCE, **_REF)
effects("preemphasis", "wave", "y=wave, coef=0.9")
