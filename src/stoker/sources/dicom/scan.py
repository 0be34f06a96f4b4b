"""Reads the headers of studies on all cores, and again when a study's files have changed."""

import os
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, islice

from stoker.memory.limits import cores
from stoker.notices import warn
from stoker.sources.dicom.files import StudyFiles
from stoker.sources.dicom.headers import read_header
from stoker.sources.dicom.saved import load_index, save_index
from stoker.sources.dicom.study import Reading, Study, assemble
from stoker.sources.pools import map_with_progress
from stoker.sources.scanning import some_of

_FILES_IN_A_JOB = 32
# A header takes about half a millisecond, and a process must have enough to pay for its start.
_FILES_FOR_A_PROCESS = 100
# Headers are held until their study is put together, at about 1.5 kB each.
_FILES_IN_A_ROUND = 100_000

# Newer scans of changed studies. They are kept here, as a Dataset that changed itself would not be
# allowed in workers.
_renewed: "weakref.WeakKeyDictionary[Study, Study]" = weakref.WeakKeyDictionary()


def scan_all(
    paths: Sequence[str], names: tuple[str, ...] | None, check: Callable[[Study], object]
) -> list[Study | Exception]:
    """Each study, or the error that its scan or `check` raised.

    The work is shared out by files, so that one large study takes all cores too.
    """
    listed = map_with_progress(partial(StudyFiles, names=names), paths, "Listing studies")
    rounds = list(_rounds(listed))
    studies: list[Study | Exception] = []
    for number, group in enumerate(rounds, 1):
        title = "Reading DICOM headers" + f" ({number} of {len(rounds)})" * (len(rounds) > 1)
        readings = _read_on_all_cores([path for files in group for path in files.paths], title)
        for files in group:
            try:
                check(study := _assemble_and_save(files, [*islice(readings, len(files.paths))]))
                studies.append(study)
            except (ValueError, OSError) as error:
                studies.append(error.with_traceback(None))
    return studies


def current(original: Study) -> Study:
    """The study as its files are now."""
    study = _renewed.get(original, original)
    if study.is_unchanged():
        return study
    if (newer := load_index(study.path, study.names)) is None:
        files = StudyFiles(study.path, study.names)
        newer = _assemble_and_save(files, _read(files.paths))
    warn_of_left_out([each for each in newer.left_out if each not in study.left_out])
    _renewed[original] = newer
    return newer


def warn_of_left_out(left_out: Iterable[tuple[str, str]]) -> None:
    paths = defaultdict(list)
    for path, kind in dict(left_out).items():
        paths[kind].append(path)
    for kind, found in paths.items():
        warn(f"DicomVolumes leaves out {kind}: {some_of(found)}.", UserWarning)


def _rounds(listed: list[StudyFiles]) -> Iterator[list[StudyFiles]]:
    start = count = 0
    for stop, files in enumerate(listed, 1):
        count += len(files.paths)
        if count >= _FILES_IN_A_ROUND or stop == len(listed):
            yield listed[start:stop]
            start, count = stop, 0


def _read_on_all_cores(paths: list[str], title: str) -> Iterator[Reading]:
    jobs = [paths[at : at + _FILES_IN_A_JOB] for at in range(0, len(paths), _FILES_IN_A_JOB)]
    # pydicom holds the GIL, so only processes can share the work.
    processes = min(cores(), len(paths) // _FILES_FOR_A_PROCESS)
    done = map_with_progress(_read, jobs, title, threads=2, processes=processes)
    return chain.from_iterable(done)


def _read(paths: list[str]) -> list[Reading]:
    readings: list[Reading] = []
    for path in paths:
        try:
            readings.append(read_header(path))
        except (ValueError, OSError) as error:
            readings.append(_if_dead_link(path) or error.with_traceback(None))
    return readings


def _if_dead_link(path: str) -> OSError | None:
    """It may have been a slice, so it cannot be passed over."""
    if os.path.exists(path) or not os.path.islink(path):
        return None
    return FileNotFoundError(f"{path!r} is a link that leads nowhere. Repair it, or remove it.")


def _assemble_and_save(files: StudyFiles, readings: list[Reading]) -> Study:
    study = assemble(files, readings)
    save_index(files, study)
    return study
