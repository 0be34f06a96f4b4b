"""Finalizers that do not swallow Ctrl-C.

Python prints and discards whatever a `__del__` or a weak reference's callback raises. A signal's
handler can raise on a function's first instruction, before any `try`, so a plain function cannot
protect itself. A generator that waits inside a `try` can.
"""

import atexit
import ctypes
import weakref
from collections.abc import Callable, Generator
from functools import partial
from typing import Any

# A weak reference's callback runs only while the reference itself is alive.
_waiting: "dict[Finalizer, weakref.ref[Any]]" = {}


class _Interrupts(list[BaseException]):
    def __bool__(self) -> bool:
        raise self.pop(0)


_interrupts = _Interrupts()
# Makes the main thread evaluate `bool(argument)` at its next instruction. For `_interrupts`, that
# raises the interrupt in the code that dropped the object.
_bool_soon = partial(
    ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.py_object)(
        ("Py_AddPendingCall", ctypes.pythonapi)
    ),
    ctypes.cast(ctypes.pythonapi.PyObject_IsTrue, ctypes.c_void_p),
)


class Finalizer:
    """Like `weakref.finalize`, but an interrupt is raised again in the code that dropped `owner`.

    `function` is then called a second time, to finish its work.
    """

    __slots__ = ("at_exit", "function")

    def __init__(self, owner: Any, function: Callable[[], Any], at_exit: bool = False) -> None:
        self.function: Callable[[], Any] | None = function
        self.at_exit = at_exit
        guard = _guarded(self)
        next(guard)
        # `next` and `map` are C, so no Python runs between posting the interrupt and returning.
        callback: Any = partial(next, map(_bool_soon, guard))
        # `next` returns its default, the reference, so that must outlive the call.
        callback.reference = _waiting[self] = weakref.ref(owner, callback)

    def __call__(self) -> None:
        """Run it now, if it has not run."""
        if function := self.function:
            try:
                function()
            except Exception:
                self.cancel()
                raise
            self.cancel()

    def cancel(self) -> None:
        self.function = None
        # Dropping the weak reference now means that no Python runs when the owner goes.
        reference = _waiting.pop(self, None)
        if reference and (callback := reference.__callback__) is not None:
            vars(callback).clear()


def _guarded(finalizer: Finalizer) -> Generator[Any, None, None]:
    try:
        yield None
        finalizer()
    except (KeyboardInterrupt, SystemExit) as interrupt:
        finalizer()
        _interrupts.append(interrupt)
    else:
        return
    yield _interrupts


@atexit.register
def _exit() -> None:
    # Later, the modules that a finalizer needs may be gone.
    for finalizer in reversed(list(_waiting)):
        if finalizer.at_exit:
            finalizer()
        finalizer.cancel()
