"""lmdb, for an environment that is open for reading only. `open` has no record: it makes files."""

import contextlib
import os
from functools import partial
from typing import Any

from stoker.errors import Unsupported
from stoker.ops import op
from stoker.ops.libraries.conditions import all_of, argument_is, open_file
from stoker.ops.objects import File, Slow, objects


def _state(environment: Any) -> tuple[object, ...]:
    try:
        is_read_only = environment.flags()["readonly"]
    except Exception as error:
        raise Unsupported("the lmdb environment is closed") from error
    if not is_read_only:
        raise Unsupported("the lmdb environment was opened without readonly=True")
    # Another process may write through a map, which need not change the file's stamp at once.
    latest = environment.info()["last_txnid"]
    return File(_data_file(environment)), latest, Slow(_check_file, environment)


def _data_file(environment: Any) -> str:
    path: str = environment.path()
    return os.path.join(path, "data.mdb") if environment.flags()["subdir"] else path


def _check_file(environment: Any) -> None:
    """lmdb does not tell its descriptor, so any that is open on the file will do."""
    path = _data_file(environment)
    for descriptor in os.listdir("/dev/fd") if os.path.isdir("/dev/fd") else ():
        with contextlib.suppress(Unsupported):
            open_file(path, int(descriptor))
            return
    raise Unsupported("its file has been moved or replaced since it was opened")


ENVIRONMENT = objects("lmdb.Environment", state=_state)
# It has no state, as it does not tell which environment it reads.
TRANSACTION = objects("lmdb.Transaction")
method = partial(op.method, TRANSACTION)

op.method(
    ENVIRONMENT,
    "begin",
    *("database", "database, write=False, buffers=False"),
    when=all_of(argument_is(None, "write", False), argument_is(None, "buffers", False)),
    aliases=True,
)
op.method(ENVIRONMENT, "stat", "database")
method(
    "get", "database.begin(), b'a', b''", "database.begin(), key=b'z', default=None", aliases=True
)
method("__enter__", "database.begin()", aliases=True)
method("__exit__", "database.begin(), None, None, None", writes=True)
method("abort commit", "database.begin()", writes=True)
