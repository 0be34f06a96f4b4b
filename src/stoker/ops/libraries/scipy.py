"""SciPy."""

from stoker.ops.op import Effect, function

# No example may show `mmap`: with it, the result is a map of the file, and not a copy.
function(
    "scipy.io.wavfile",
    "read",
    "saved(scipy.io.wavfile.write, '.wav', 8000, row)",
    "saved(scipy.io.wavfile.write, '.wav', 8000, ints.astype('i2'))",
    effect=Effect.READ,
)
