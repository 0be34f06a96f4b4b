"""torch's internals, other than the `DataLoader` methods that a subclass overrides."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from operator import attrgetter
from typing import Any

import torch
from torch.autograd import profiler
from torch.nn.modules import module as modules
from torch.utils import data

from stoker.adapters.selftest import Private, self_test

# The attributes in which a `Module` keeps its members, and what can change its call.
SUBMODULES = "_modules"
MEMBERS = ("_parameters", "_buffers", SUBMODULES)
FORWARD_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
CALL_HOOKS = (*FORWARD_HOOKS, "_compiled_call_impl")

default_store = Private("torch", "torch.distributed.distributed_c10d:_get_default_store")
pin_memory = Private("torch", "torch.utils.data._utils.pin_memory:pin_memory")
tree_leaves = Private("torch", "torch.utils._pytree:tree_leaves")
tree_map_only = Private("torch", "torch.utils._pytree:tree_map_only")

write_count: Callable[[torch.Tensor], int] = attrgetter("_version")
# The public methods of a `TypedStorage` warn that it is deprecated, but pickled tensors hold one.
untyped_storage: Callable[[Any], torch.UntypedStorage] = attrgetter("_untyped_storage")


@self_test("torch", "its collate functions")
def collate_test() -> bool:
    module = import_module("torch.utils.data._utils.collate")
    kinds = ("tensor", "numpy_array", "numpy_scalar", "float", "int", "str")
    return (
        all(hasattr(module, f"collate_{kind}_fn") for kind in kinds)
        and isinstance(module.default_collate_fn_map, dict)
        and module.collate([1, 2], collate_fn_map={int: lambda batch, **_: sum(batch)}) == 3
    )


collate_test.require()
collate: Any = import_module("torch.utils.data._utils.collate")


@self_test("torch", "a tensor's count of writes")
def write_count_test() -> bool:
    with torch.inference_mode(False):
        tensor = torch.zeros(1, device="cpu")
        return write_count(tensor) < write_count(tensor.add_(1))


@self_test("torch", "its stacks of modes")
def modes_test() -> bool:
    before = torch._C._len_torch_function_stack()
    with torch.overrides.BaseTorchFunctionMode():
        inside = torch._C._len_torch_function_stack()
    return inside == before + 1 and torch._C._len_torch_dispatch_stack() >= 0


# How many modes are active on this thread. Every batch asks, so no Python function is in between.
# If they are missing, the self-test fails and nothing is compiled.
function_modes: Callable[[], int] = getattr(torch._C, "_len_torch_function_stack", int)
dispatch_modes: Callable[[], int] = getattr(torch._C, "_len_torch_dispatch_stack", int)


@self_test("torch", "a Module's members and hooks")
def module_test() -> bool:
    module = torch.nn.Sequential(inner := torch.nn.Identity())
    module.register_forward_hook(print)
    module.register_forward_pre_hook(print)
    own, for_all = vars(module), (modules._global_forward_hooks, modules._global_forward_pre_hooks)
    return (
        [list(own[name].values()) for name in MEMBERS] == [[], [], [inner]]
        and all(print in own[name].values() for name in FORWARD_HOOKS)
        and all(isinstance(hooks, dict) for hooks in for_all)
    )


def global_hook_count() -> int:
    if module_test.failure:
        return 0
    return len(modules._global_forward_hooks) + len(modules._global_forward_pre_hooks)


def print_options() -> tuple[object, ...]:
    return () if printing_test.failure else tuple(vars(printing_test.get()).values())


printing_test = Private("torch", "torch._tensor_str:PRINT_OPTS")


# Every batch asks this too. Without the flag the answer is always yes, which only costs time.
may_be_profiling: Callable[[], bool] = partial(getattr, profiler, "_is_profiler_enabled", True)
profiler_test = Private("torch", "torch.autograd.profiler:_is_profiler_enabled")


@self_test("torch", "a worker's seed and information")
def worker_test() -> bool:
    worker: Any = data._utils.worker
    before = worker._worker_info
    worker._worker_info = info = worker.WorkerInfo(id=0, num_workers=1, seed=0, dataset=())
    is_seen = data.get_worker_info() is info
    worker._worker_info = before
    return is_seen and len(worker._generate_state(0, 0)) == 4


def set_worker_info(**fields: Any) -> None:
    """What `get_worker_info()` returns from now on; None if there are no fields."""
    worker_test.require()
    data._utils.worker._worker_info = data._utils.worker.WorkerInfo(**fields) if fields else None


def worker_numpy_seed(base_seed: int, worker: int) -> Any:
    worker_test.require()
    return data._utils.worker._generate_state(base_seed, worker)


@self_test("torch", "its fetcher")
def fetcher_test() -> bool:
    fetcher = data._DatasetKind.create_fetcher(data._DatasetKind.Iterable, "abc", True, list, False)
    return [*fetcher.fetch([None, None]), *fetcher.dataset_iter] == ["a", "b", "c"]


def fetcher_for(dataset: Any, batched: bool, collate_fn: Any, drop_last: bool) -> Any:
    """What torch's loader turns one batch's indices into a batch with."""
    fetcher_test.require()
    kinds = data._DatasetKind
    kind = kinds.Iterable if isinstance(dataset, data.IterableDataset) else kinds.Map
    return kinds.create_fetcher(kind, dataset, batched, collate_fn, drop_last)
