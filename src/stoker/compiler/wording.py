"""How `explain()` prints a step's `kind`, `how` and `why`.

Programs compare those fields, so their values cannot change. What a person reads can, and is here.
"""

import re

_AT_ONCE = "a whole batch at once"
_CANNOT_COMPILE = "Stoker cannot compile"
_NOT_CACHED = "so finished samples are not cached"
_ONE_BY_ONE = "loading one sample at a time"

# For `kind` and `how`. Any other value is printed unchanged.
LABELS = {
    "pure": "deterministic",
    "opaque": "unknown",
    "as it is": "unchanged",
    "as it is, per sample": "unchanged, per sample",
    "as it is, per batch": "unchanged, per batch",
    "every epoch": "again in every epoch",
    "padded from packed numbers": "padded by Stoker, per batch",
}

# For `why`. A key is the end of a clause, and `{}` stands for a part that varies.
REASONS = {
    # The loader as a whole
    "compile is off": "compile is off (compile=False or STOKER_COMPILE=0)",
    "a stream has no indices to plan for": (
        "an IterableDataset has no indices, which Stoker needs to cache or compile samples"
    ),
    "it changes so often, or is so short, that planning would cost more than it saves": (
        "the Dataset is so short, or changes so often, that compiling would cost more than it saves"
    ),
    "its parts are too many and too small to be worth planning": (
        "its parts are too many and too small to be worth compiling"
    ),
    "planning failed": "Stoker failed to analyse this code, so please report this",
    "the kernels could not be built ({})": "Stoker's compiled code could not be built ({})",
    "a spot check failed: {}": "compiled code gave another result than the library's own: {}",
    "whole batches measured slower than the plain path": (
        f"compiled batches measured slower than {_ONE_BY_ONE}"
    ),
    "most batches proved unlike the first sample": (
        "it was compiled for samples like the first, and most batches had others, such as "
        "another size"
    ),
    "nothing has been kept": "nothing has been cached so far",
    "collate_fn needs each sample": "a custom collate_fn must be given each sample separately",
    "target_transform needs each sample": "target_transform must be called on each label",
    "torch's default_collate_fn_map is changed": (
        "your code or an imported library has changed torch's default_collate_fn_map"
    ),
    # Random numbers
    "it draws random numbers": f"it draws random numbers, {_NOT_CACHED}",
    "it draws random numbers ({})": f"it draws random numbers ({{}}), {_NOT_CACHED}",
    'with rng="torch", samples draw one after another': (
        'with rng="torch", samples must get their random numbers one after another'
    ),
    "a sample draws too many numbers": "a sample needs too many random numbers to be compiled",
    "where a field's draws begin depends on the sample": (
        "how many random numbers come before a field's own depends on the sample"
    ),
    "the number of channels depends on a draw": "the number of channels is random",
    "its draw is compiled for a default dtype of float32 only": (
        "its random choice is compiled only while torch's default dtype is float32"
    ),
    "its draws are compiled for a default dtype of float32 only": (
        "its random choices are compiled only while torch's default dtype is float32"
    ),
    # Transforms
    "no rule covers it": "Stoker has no compiled version of it",
    "no rule covers a transform inside it": (
        "Stoker has no compiled version of a transform inside it"
    ),
    "no rule covers {}.__getitem__": f"{_CANNOT_COMPILE} {{}}.__getitem__",
    "its rule does not know the attribute {}": (
        "Stoker's compiled version of it does not know the attribute {}"
    ),
    "one sample at a time, only its conversion to a tensor is fused": (
        "when samples are loaded one at a time, only its conversion to a tensor is compiled"
    ),
    "the samples are PIL images": (
        "the samples are PIL images. End the transforms with a conversion to a tensor"
    ),
    "the samples may stack channels-last": "torch might give the batch a channels-last layout",
    "kernels compute only with opaque grey and RGB pixels": (
        "it is compiled only for grey and RGB images without transparency"
    ),
    "Pillow is as quick, or the kernels do not know its mode": (
        "Pillow is as quick, or it is not compiled for this image mode"
    ),
    "only kernels of 3 by 3 are compiled": "only filters of 3 by 3 are compiled",
    "the kernel is not 3x3, or its scale is 0": "the filter is not 3 by 3, or its scale is 0",
    "it does not suit the kernel": "it is not compiled for this dtype or layout",
    # Code that cannot be compiled for a whole batch
    "has no whole-batch form": f"cannot run on {_AT_ONCE}",
    "has no whole-batch form with these arguments": (
        f"cannot run on {_AT_ONCE} with these arguments"
    ),
    "the attribute {} has no whole-batch form": f"the attribute {{}} cannot be read for {_AT_ONCE}",
    "an exception handler": f"{_CANNOT_COMPILE} a try block",
    "a while loop": f"{_CANNOT_COMPILE} a while loop",
    "a test on a per-sample value": (
        f"{_CANNOT_COMPILE} a condition that can differ from sample to sample"
    ),
    "a test on a sample comes after a step that is random": (
        f"{_CANNOT_COMPILE} a condition on a sample that comes after a random step"
    ),
    "a test on a {}": f"{_CANNOT_COMPILE} a test of whether a {{}} is true",
    "is not followed": "cannot be compiled",
    "`is` is followed only with None, True and False": (
        "`is` is compiled only with None, True and False"
    ),
    "a with block is followed only for an image's file": (
        "a with block is compiled only if it opens an image file"
    ),
    "only plain indexing is followed": "only indexing by integers and slices is compiled",
    "a loop is too long to follow": "a loop is too long to compile",
    "it takes too many steps": "it has too many operations to compile",
    "its calls go too deep": "its calls are nested too deeply to compile",
    "may run code": f"may run code that {_CANNOT_COMPILE}",
    "an index may change unseen": "an index could change without Stoker noticing",
    "the number of values is wrong": "an assignment unpacks the wrong number of values",
    "no one value holds all that is used of the file": (
        "it uses several things from the file, which cannot be cached as one value. To cache "
        "them, use @stoker.cached on a function that takes the path"
    ),
    "it passes a download on": "it hands a downloaded response to other code",
    "it streams its download": "it downloads in pieces (stream=True), which is not cached",
    # Samples that cannot be cached
    "and Stoker has no record of what that does": f"which Stoker does not know, {_NOT_CACHED}",
    "with arguments that Stoker has no record of": (
        f"with arguments that Stoker does not know, {_NOT_CACHED}"
    ),
    "it has arguments that Stoker has no record of": "it has arguments that Stoker does not know",
    "Stoker has no record of {}": "Stoker does not know what {} does",
    "Stoker does not follow {}": f"Stoker cannot analyse {{}}, {_NOT_CACHED}",
    "that Stoker does not follow": "that Stoker cannot analyse",
    "Stoker cannot follow": f"Stoker cannot analyse, {_NOT_CACHED}",
    "it cannot be rewritten": "Stoker cannot analyse its source",
    "it changes a {} that was there before the sample": (
        f"it changes a {{}} that outlives the sample, {_NOT_CACHED}"
    ),
    "it writes to an array that was there before the sample": (
        f"it writes to an array that outlives the sample, {_NOT_CACHED}. Write to a copy"
    ),
    "it changes a frame in place": (
        f"it changes a DataFrame or Series in place, {_NOT_CACHED}. Change a copy"
    ),
    "it is None": "the sample is None, which is not cached",
    "of what it returns, {}": "in the sample that it returns, {}",
    "it looks up too many things to check them at each hit": (
        "it reads too many values for Stoker to check them each time a cached sample is used"
    ),
    "what it reads changes before each use": (
        "the data that it reads keeps changing, so a cached sample would never be used"
    ),
    "a smaller value is kept, from which each sample is quickly made": (
        "a smaller value is cached instead, from which each sample is quickly made"
    ),
    "to look a sample up measured slower than to load it": (
        "reading samples from the cache measured slower than loading them"
    ),
    "to record a sample takes far longer than to load it": (
        "checking whether a sample can be cached takes far longer than loading it"
    ),
    "the file has no stamp": "Stoker could not tell if the file changed",
}


def label(value: str) -> str:
    return LABELS.get(value, value)


def kind_label(kind: str, why: str) -> str:
    # `kind` is about a step's own code, while `why` also covers what that calls.
    return "random" if kind == "pure" and "it draws random numbers" in why else label(kind)


def reworded(why: str) -> str:
    """It keeps what stands around the clause: the place before it, and any advice after it."""
    # The longest first, as a short key may also fit the clause of a long one.
    for key in sorted(REASONS, key=len, reverse=True):
        clause = "(.+?)".join(map(re.escape, key.split("{}")))
        if found := re.search(rf"(?<!\S){clause}(?=[.:] |$)", why, re.DOTALL):
            wording = REASONS[key].format(*found.groups())
            return why[: found.start()] + wording + why[found.end() :]
    return why
