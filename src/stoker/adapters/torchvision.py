"""The internals of torchvision's v2 transforms."""

import sys
from typing import Any

from stoker.adapters.selftest import self_test

_V2, _HELPERS = "torchvision.transforms.v2", "torchvision.tv_tensors._torch_function_helpers"
# A module and its global: what `set_image_backend` and `set_return_type` change.
TORCHVISION_SETTINGS = (("torchvision", "_image_backend"), (_HELPERS, "_TORCHFUNCTION_SUBCLASS"))


@self_test("torchvision", "its v2 transforms")
def transforms_test() -> bool:
    pad = sys.modules[_V2].Pad(1, fill={int: 3, "others": 4})
    backend, subclass = (vars(sys.modules[module])[name] for module, name in TORCHVISION_SETTINGS)
    return (
        (fill_for(pad, int), fill_for(pad, str)) == (3, 4)
        and backend == sys.modules["torchvision"].get_image_backend()
        and subclass is sys.modules[_HELPERS]._must_return_subclass()
    )


def v2_change() -> str | None:
    """Why the v2 transforms may not behave as Stoker knows them; None if they will."""
    if _V2 in sys.modules and transforms_test.failure:
        return transforms_test.failure
    return "tv_tensors.set_return_type is on" if keeps_tv_tensors() else None


def keeps_tv_tensors() -> bool:
    """Whether torch's operations on one give another, as `set_return_type` can ask."""
    return getattr(sys.modules.get(_HELPERS), "_TORCHFUNCTION_SUBCLASS", False)


def fill_for(transform: Any, image_type: type) -> Any:
    return transform._fill.get(image_type, transform._fill.get("others"))
