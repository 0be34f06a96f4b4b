"""The builder's process: `python -m stoker.kernels.build PARENT FOLDER GROUP` writes kernels.

Numba holds the GIL for seconds while it compiles, and takes half a second to load even a cached
function. Machine code that stands alone loads in a tenth of that, and without Numba.
A libjpeg's file, version and struct size may follow, to have that library tested.
"""

import os
import re
import sys
import threading
import time
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import psutil
from filelock import FileLock

from stoker.kernels import store
from stoker.kernels.layout import GROUPS, PHOTO_ARITY
from stoker.kernels.libjpeg import JpegBinding

_C_LIBRARY = {"malloc", "calloc", "free", "memcpy", "memmove", "memset", "_setjmp", "sqrt"}


def object_code(name: str, arity: int) -> bytes:
    import llvmlite.binding as llvm
    import numba

    home, _, function_name = name.partition(".")
    package = "loops.photos" if name in PHOTO_ARITY else "loops"
    function = getattr(import_module(f"stoker.kernels.{package}.{home}"), function_name)
    signature = numba.int64(*[numba.int64] * arity)
    compiled = numba.cfunc(signature, error_model="numpy", forceinline=True, _nrt=False)(function)
    module = llvm.parse_assembly(text := compiled.inspect_llvm())
    for symbol in module.functions:
        if symbol.name == compiled.native_name:
            symbol.name = store.symbol(name)
        elif not symbol.is_declaration:
            # No code is made for a function that has been inlined wherever it was called.
            is_called = len(re.findall(f'@"?{re.escape(symbol.name)}', text)) > 1
            symbol.linkage = "internal" if is_called else "available_externally"
        elif not symbol.name.startswith("llvm.") and symbol.name not in _C_LIBRARY:
            raise RuntimeError(f"kernel {name} would need {symbol.name} from Numba's runtime")
    return bytes(store.target_machine().emit_object(module))


def _end_with(parent: int) -> None:
    """It polls. On Windows, a thread that waits on standard input keeps NumPy from loading."""
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(parent)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.2)
    os._exit(1)


def main(parent: int, folder: Path, group: str, *libjpeg: str) -> None:
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    if GROUPS[group] is PHOTO_ARITY:
        # These spell out their vectors, so the costliest optimisations would only add seconds.
        os.environ.update(NUMBA_OPT="2", NUMBA_LOOP_VECTORIZE="0")
    # Ranks start together; one compiles and the others find its work done.
    with FileLock(folder / f"{group}.lock"):
        for name, arity in GROUPS[group].items():
            if store.read(folder, name) is None:
                store.write(folder, name, object_code(name, arity))
        if libjpeg:
            path, version, struct_bytes = libjpeg
            JpegBinding(path, int(version), int(struct_bytes)).write_verdict(folder)


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]), *sys.argv[3:])
