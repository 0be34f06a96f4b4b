"""soundfile."""

import sys
from functools import partial

from stoker.ops.op import Decoding, Effect, function

read = partial(
    function,
    "soundfile",
    "read",
    effect=Effect.READ,
    settings=lambda: (sys.modules["soundfile"].__libsndfile_version__,),
)
_WAV = "saved(soundfile.write, '.wav', row, 8000)"
read(_WAV, "saved(soundfile.write, '.flac', floats, 8000), dtype='float32', always_2d=True")
# In code that is not traced, a part may be a random crop, and each would be an entry.
read(
    f"{_WAV}, start=1, stop=4, dtype='float32'",
    f"{_WAV}, frames=3, always_2d=True",
    decoding=Decoding.RAW,
)
