"""Fashion-MNIST where it is installed or can be downloaded, and generated images otherwise."""

import gzip
import socket
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import TensorDataset

from stoker.home import cache_home

# Where Debian's dataset-fashion-mnist puts it.
INSTALLED = Path("/usr/share/datasets/fashion-mnist")
_COUNT, _CLASSES, _SIDE = 60_000, 10, 28
_DOWNLOAD_TIMEOUT = 15


def fashion_mnist() -> tuple[Any, str] | None:
    """The training set with the usual transforms, and where it came from."""
    if find_spec("torchvision") is None:
        return None
    from torchvision import datasets, transforms

    transform = transforms.Compose(
        [transforms.ToTensor(), transforms.Normalize((0.286,), (0.353,))]
    )
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_DOWNLOAD_TIMEOUT)
    try:
        root = cache_home() / "demo"
        installed = _unpack_installed(root / "FashionMNIST" / "raw")
        dataset = datasets.FashionMNIST(root, transform=transform, download=not installed)
    except (OSError, RuntimeError, EOFError):
        return None
    finally:
        socket.setdefaulttimeout(timeout)
    return dataset, f"Fashion-MNIST, from {INSTALLED if installed else root}"


def generated() -> tuple[Any, str]:
    """Noisy copies of one random pattern for each class."""
    generator = torch.Generator().manual_seed(0)
    labels = torch.randint(_CLASSES, (_COUNT,), generator=generator)
    patterns = torch.randn(_CLASSES, 1, _SIDE, _SIDE, generator=generator) / 8
    images = torch.randn(_COUNT, 1, _SIDE, _SIDE, generator=generator).add_(patterns[labels])
    return TensorDataset(images, labels), "generated images in a TensorDataset"


def _unpack_installed(folder: Path) -> bool:
    archives = list(INSTALLED.glob("*-ubyte.gz"))
    for archive in archives:
        if not (target := folder / archive.stem).exists():
            folder.mkdir(parents=True, exist_ok=True)
            unfinished = target.with_suffix(".part")
            unfinished.write_bytes(gzip.decompress(archive.read_bytes()))
            unfinished.replace(target)
    return bool(archives)
