"""soundfile."""

import sys
from functools import partial

from stoker.ops.libraries.conditions import all_of, argument_is, is_file, is_path
from stoker.ops.objects import objects
from stoker.ops.op import Decoding, Effect, attribute, function, method


def _settings() -> tuple[object, ...]:
    return (sys.modules["soundfile"].__libsndfile_version__,)


read = partial(
    function,
    "soundfile",
    "read",
    effect=Effect.READ,
    settings=_settings,
)
_WAV = "saved(soundfile.write, '.wav', row, 8000)"
read(_WAV, "saved(soundfile.write, '.flac', floats, 8000), dtype='float32', always_2d=True")
# In code that is not traced, a part may be a random crop, and each would be an entry.
read(
    f"{_WAV}, start=1, stop=4, dtype='float32'",
    f"{_WAV}, frames=3, always_2d=True",
    decoding=Decoding.RAW,
)

# All that follows is for recorded runs alone.
opener = partial(
    function,
    "soundfile",
    effect=Effect.READ,
    decoding=Decoding.RAW,
    traced=False,
    settings=_settings,
)
opener(
    "read",
    f"{_WAV}, 9, 1, None, 'int16', True, 0",
    f"{_WAV}, frames=9, start=1, stop=None, dtype='int16', always_2d=True, fill_value=0",
    when=is_file,
)
opener("info", _WAV, when=is_path)
attribute(
    objects("soundfile._SoundFileInfo"),
    "samplerate channels frames duration format subtype",
    f"soundfile.info({_WAV})",
)
opener(
    "SoundFile",
    f"{_WAV}, 'r'",
    f"{_WAV}, mode='r'",
    when=all_of(is_path, argument_is(1, "mode", "r", "rb")),
)
SOUND, _OPENED = objects("soundfile.SoundFile"), f"soundfile.SoundFile({_WAV})"
attribute(SOUND, "samplerate channels frames format subtype", _OPENED)
method(SOUND, "__enter__", _OPENED, aliases=True)
method(SOUND, "tell __len__", _OPENED)
method(SOUND, "seek", f"{_OPENED}, 2, 0", writes=True)
method(
    SOUND,
    "read",
    f"{_OPENED}, 2, 'float32'",
    f"{_OPENED}, frames=9, dtype='int16', always_2d=True, fill_value=0",
    writes=True,
)
method(SOUND, "close", _OPENED, writes=True)
method(SOUND, "__exit__", f"{_OPENED}, None, None, None", writes=True)
