"""torchvision's Datasets and transforms, as kernels."""

# Importing these fills the table of rules.
from stoker.plan.vision import augmentations, transforms  # noqa: F401
