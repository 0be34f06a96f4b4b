"""The Hugging Face Trainer builds its loaders itself, and hands them to Accelerate."""

import os
from typing import Any, TypeVar

from torch.utils import data

from stoker.adapters.accelerate import inner_loader
from stoker.arguments import Extras, is_auto
from stoker.integrations.accelerate import options_of, refuse_shard, take_over
from stoker.loader import DataLoader
from stoker.notices import warn

T = TypeVar("T")

_MAKERS = ("get_train_dataloader", "get_eval_dataloader", "get_test_dataloader")


def use_in_trainer(trainer: T, **options: Any) -> T:
    """Have a `transformers.Trainer` load with Stoker. `options` are `DataLoader`'s own keywords.

    Unless they give `num_workers`, it is `dataloader_num_workers` if that is set, else `"auto"`.
    """
    if not all(hasattr(trainer, name) for name in _MAKERS):
        raise TypeError(f"use_in_trainer takes a Trainer, but got a {type(trainer).__name__}")
    if unknown := sorted(set(options) - {*Extras._fields, "num_workers"}):
        raise TypeError(
            f"use_in_trainer takes num_workers and the keywords that Stoker adds, but got "
            f"{unknown[0]!r}. Give torch's own in TrainingArguments."
        )
    refuse_shard(options.get("shard"))
    for name in _MAKERS:
        setattr(trainer, name, _taking_over(getattr(trainer, name), options))
    return trainer


def _taking_over(make: Any, options: dict[str, Any]) -> Any:
    make = getattr(make, "without_stoker", make)

    def loader(*arguments: Any, **keywords: Any) -> Any:
        prepared = make(*arguments, **keywords)
        base = inner_loader(prepared)
        if base is prepared and type(base) not in (data.DataLoader, DataLoader):
            if isinstance(base, DataLoader) and not options:
                return prepared
            warn(
                f"use_in_trainer has no effect on the {type(base).__name__} that this Trainer "
                "makes, which is not torch's DataLoader itself. Derive that class from "
                "stoker.DataLoader and give it the options, or start the script with `stoker run`."
            )
            return prepared
        if isinstance(base, DataLoader):
            # The Trainer reuses an evaluation loader, and a subclass may make Stoker's itself.
            own = options_of(base)
            own["num_workers"] = "auto" if is_auto(base.num_workers) else base.num_workers
            is_done = all(own[name] == value for name, value in options.items())
            return prepared if is_done else take_over(prepared, own | options)
        chosen = {"num_workers": base.num_workers or "auto", **options}
        init = getattr(base.worker_init_fn, "func", base.worker_init_fn)
        # The Trainer's `seed_worker` is not needed where Stoker seeds each sample.
        is_torchs = (options.get("rng") or os.environ.get("STOKER_RNG")) == "torch"
        is_kept = isinstance(base.dataset, data.IterableDataset) or (is_torchs and base.num_workers)
        if getattr(init, "__name__", "") == "seed_worker" and not is_kept:
            chosen["worker_init_fn"] = None
        return take_over(prepared, chosen)

    loader.without_stoker = make  # type: ignore[attr-defined]
    return loader
