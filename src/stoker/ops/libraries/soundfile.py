"""soundfile."""

import sys

from stoker.ops.op import Effect, function

function(
    "soundfile",
    "read",
    "saved(soundfile.write, '.wav', row, 8000)",
    "saved(soundfile.write, '.flac', floats, 8000), dtype='float32', always_2d=True",
    "saved(soundfile.write, '.wav', row, 8000), start=1, stop=4",
    "saved(soundfile.write, '.wav', row, 8000), frames=3",
    effect=Effect.READ,
    settings=lambda: (sys.modules["soundfile"].__libsndfile_version__,),
)
