"""Says how to make a change in the user's own terms, or finds that it cannot be made."""

from collections import defaultdict
from typing import Any, NamedTuple

from torch.utils import data

from stoker.doctor.display.words import keywords
from stoker.doctor.measure.copies import has_worker_init
from stoker.doctor.measure.trials import Change
from stoker.doctor.origins.flags import Flag
from stoker.doctor.origins.trace import Keyword, LoaderOrigin
from stoker.doctor.source_lines import SourceLine
from stoker.loader import DataLoader


class Instruction(NamedTuple):
    text: str
    place: SourceLine | None  # the line to edit; None if only the command changes
    trial: Change  # all that following it changes about the loader


class Instructor:
    """`script` is what follows `python` in the command, without the script's own arguments."""

    def __init__(
        self, loader: Any, origin: LoaderOrigin, script: str | None, ranks: int = 1
    ) -> None:
        self._loader, self._origin, self._script, self._ranks = loader, origin, script, ranks
        self._is_stokers = isinstance(loader, DataLoader)

    def instruction(self, change: Change) -> Instruction | None:
        switches = change.library == "stoker" and not self._is_stokers
        if change.library == "stoker" and self._origin.trainer:
            found = self._in_trainer(change)
        elif switches:
            found = self._other_class(change) or self._under_stoker_run(change)
        else:
            found = self._arguments(change)
        if found and any(map(change.arguments.get, ("persistent_workers", "overlap_epochs"))):
            caveat = " This is safe only if the Dataset does not change between epochs."
            return found._replace(text=found.text + caveat)
        return found

    def _arguments(self, change: Change) -> Instruction | None:
        wanted, follows = dict(change.arguments), self._origin.persists_with_workers
        if wanted.get("num_workers") == 0 and self._origin.needs_workers:
            return None
        if follows is not None and "num_workers" in wanted:
            persistent = follows and wanted["num_workers"] != 0
            if wanted.setdefault("persistent_workers", persistent) == persistent:
                del wanted["persistent_workers"]
                if persistent != self._loader.persistent_workers:
                    change = Change(change.library, wanted | {"persistent_workers": persistent})
        steps: list[str] = []
        calls: dict[tuple[str | None, SourceLine | None], dict[str, Any]] = defaultdict(dict)
        # A flag may also reach another loader, whose persistent workers torch would then refuse.
        stays_local = wanted.get("persistent_workers") is False
        for name, value in wanted.items():
            control = self._control(name, value, stays_local)
            if control is None:
                return None
            if isinstance(control, Keyword):
                calls[control.function, control.place][control.name] = value
            elif control.given:
                steps.append(
                    f"In the command, change `{control.given}` to `{control.spelled(value)}`."
                )
            else:
                steps.append(f"Add `{control.spelled(value)}` at the end of the command.")
        for (function, place), values in calls.items():
            what = f"the call of `{function}`" if function else "the dictionary"
            where = f"In {what} at {place}" if place else "Where the loader is made"
            steps.append(f"{where}, set `{keywords(values)}`.")
        return Instruction(" ".join(steps), next((place for _, place in calls), None), change)

    def _control(self, name: str, value: object, stays_local: bool) -> Flag | Keyword | None:
        controls = self._origin.controls.get(name, [])
        for control in reversed(controls) if stays_local else controls:
            if isinstance(control, Flag):
                if control.takes(value):
                    return control
            # Other code may do arithmetic with the number of workers.
            elif value != "auto" or issubclass(control.loader_class or object, DataLoader):
                return control
        return None

    def _other_class(self, change: Change) -> Instruction | None:
        call = next(reversed(self._origin.controls.get("num_workers", [])), None)
        if not isinstance(call, Keyword) or call.loader_class is not data.DataLoader:
            return None
        function, place = call.function, call.place
        where = f"at {place}" if place else "where the loader is made"
        # An omitted number means "auto" to Stoker's loader, so the number is always stated.
        values = {"num_workers": self._loader.num_workers, **change.arguments}
        text = (
            f"Add `import stoker`, replace `{function}` {where} with `stoker.DataLoader`, and "
            f"set `{keywords(values)}` there."
        )
        return Instruction(text, place, change)

    def _under_stoker_run(self, change: Change) -> Instruction | None:
        loader, own = self._loader, self._loader.num_workers
        workers = change.arguments.get("num_workers", own)
        is_stream = isinstance(loader.dataset, data.IterableDataset)
        # It leaves a loader alone whose class makes its own iterator, and a stream's workers too.
        is_torchs = type(loader)._get_iterator is data.DataLoader._get_iterator
        if not (self._script and is_torchs) or (is_stream and workers != own):
            return None
        old, new = "python", f"stoker run --workers {workers}"
        if self._ranks > 1:
            old, new = "", f"-m {new}"
        before = f"{old} {self._script}".strip()
        text = f"In the command, change `{before}` to `{new} {self._script}`."
        if workers == "auto" and own and has_worker_init(loader):
            # It keeps the workers of such a loader, unless the script asks for none.
            unset = {"persistent_workers": False} if loader.persistent_workers else {}
            first = self._arguments(Change("torch", {"num_workers": 0, **unset}))
            if first is None:
                return None
            trial = Change("stoker", change.arguments | unset, without_init=True)
            return Instruction(f"{text} {first.text}", first.place, trial)
        return Instruction(text, None, change._replace(without_init=workers == "auto" and not own))

    def _in_trainer(self, change: Change) -> Instruction | None:
        """The Trainer builds torch's loader itself, and only its own arguments reach that."""
        if change.arguments.keys() & {"persistent_workers", "pin_memory"}:
            others = change.arguments.keys() - {"persistent_workers", "pin_memory"}
            return None if others else self._arguments(change)
        assert self._origin.trainer
        name, place = self._origin.trainer
        given = f", {keywords(change.arguments)}" if change.arguments else ""
        call = f"stoker.integrations.use_in_trainer({name or 'trainer'}{given})"
        text = f"Add `import stoker.integrations`, and put `{call}` on a line before {place}."
        if name is None:
            text += " Keep the Trainer in a variable named `trainer` for that."
        is_stream = isinstance(self._loader.dataset, data.IterableDataset)
        return Instruction(text, place, change._replace(without_init=not is_stream))
