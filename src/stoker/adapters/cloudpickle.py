"""cloudpickle's table of the classes that it has sent or received by value."""

import cloudpickle

from stoker.adapters.selftest import self_test


@self_test("cloudpickle", "its table of classes")
def classes_test() -> bool:
    cloudpickle.dumps(cls := type("Example", (), {}))
    return cls in cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID.values()


def forget_classes() -> None:
    """cloudpickle would otherwise update its earlier copy of a class, which keeps deleted names."""
    classes_test.require()
    cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID.clear()
