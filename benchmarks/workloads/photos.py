"""An `ImageFolder` of real photos with the ImageNet recipes."""

import shutil
from functools import cache, partial
from itertools import cycle, islice

import numpy as np
from torch import nn
from torchvision import datasets, transforms

from benchmarks.harness import (
    BEST_TORCH,
    Contender,
    Target,
    TorchLoader,
    Workload,
    cold,
    scratch,
    shared,
    torch_sweep,
    trainer,
    warm_only,
)
from stoker import Cache
from stoker.memory.limits import cores

COUNT, BATCH = 2000, 64
MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
TO_TENSOR = [transforms.ToTensor(), transforms.Normalize(MEAN.tolist(), STD.tolist())]
CROP = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()]
RECIPES = {
    "train": [*CROP, *TO_TENSOR],
    "eval": [transforms.Resize(256), transforms.CenterCrop(224), *TO_TENSOR],
    "jitter": [
        *CROP,
        transforms.ColorJitter(0.4, 0.4, 0.4, 0.1),
        *TO_TENSOR,
        transforms.RandomErasing(),
    ],
    "randaugment": [*CROP, transforms.RandAugment(), *TO_TENSOR],
}
# What 2,000 of the photos take, decoded.
DECODED_BYTES = 1_030_000_000


@cache
def photo_folder(count=COUNT):
    root = scratch() / f"photos-{count}"
    for number, photo in enumerate(islice(cycle(sorted(shared("photos").glob("*/*.jpg"))), count)):
        (root / photo.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(photo, root / photo.parent.name / f"{number:04}.jpg")
    return root


def folder(recipe):
    return datasets.ImageFolder(photo_folder(), transforms.Compose(RECIPES[recipe]))


class Dali:
    def __init__(self, training):
        from nvidia.dali import fn, pipeline_def, types

        @pipeline_def(batch_size=BATCH, num_threads=cores(), device_id=None)
        def pipeline():
            files, labels = fn.readers.file(file_root=str(photo_folder()), shuffle_after_epoch=True)
            if training:
                images = fn.decoders.image_random_crop(
                    files, random_area=[0.08, 1], num_attempts=10
                )
                images, mirror = fn.resize(images, size=[224, 224]), fn.random.coin_flip()
            else:
                images, mirror = fn.resize(fn.decoders.image(files), resize_shorter=256), 0
            options = {"mean": list(MEAN * 255), "std": list(STD * 255), "dtype": types.FLOAT}
            return fn.crop_mirror_normalize(
                images, crop=(224, 224), mirror=mirror, **options
            ), labels

        self.pipeline = pipeline()
        self.pipeline.build()

    def __iter__(self):
        # Its own buffers, which the next call overwrites: no copy into a tensor is counted.
        return (self.pipeline.run() for _ in range(round(COUNT / BATCH)))


def ffcv(mode, training):
    from ffcv import transforms as steps
    from ffcv.fields import IntField, RGBImageField, decoders
    from ffcv.loader import Loader, OrderOption
    from ffcv.writer import DatasetWriter

    path = scratch() / f"photos-{mode}.beton"
    if not path.exists():
        fields = {"image": RGBImageField(write_mode=mode), "label": IntField()}
        writer = DatasetWriter(str(path), fields, num_workers=cores())
        writer.from_indexed_dataset(datasets.ImageFolder(photo_folder()))
    crop = [decoders.CenterCropRGBImageDecoder((224, 224), 224 / 256)]
    if training:
        crop = [decoders.RandomResizedCropRGBImageDecoder((224, 224)), steps.RandomHorizontalFlip()]
    normalise = steps.NormalizeImage(MEAN * 255, STD * 255, np.float32)
    pipelines = {
        "image": [*crop, normalise, steps.ToTensor(), steps.ToTorchImage()],
        "label": [decoders.IntDecoder(), steps.ToTensor()],
    }
    return Loader(str(path), BATCH, cores(), order=OrderOption.RANDOM, pipelines=pipelines)


def photos(recipe):
    dataset, training = folder(recipe), recipe == "train"
    ours = partial(warm_only, dataset=dataset, batch_size=BATCH)
    contenders = [
        ours("stoker"),
        cold("stoker cold", dataset, BATCH),
        ours("stoker cache=False", cache=False),
        *torch_sweep(dataset, BATCH, (2, 3), shuffle=True),
    ]
    targets = [Target(name, BEST_TORCH, 1) for name in ("stoker cold", "stoker cache=False")]
    if recipe in ("train", "eval"):
        half = DECODED_BYTES // 2 if training else COUNT * 224 * 224 * 3 // 2
        contenders += [
            ours("stoker, half cached", cache=half),
            Contender("DALI on CPU", partial(Dali, training), needs="nvidia.dali"),
            Contender("FFCV jpg", partial(ffcv, "jpg", training), needs="ffcv"),
            Contender("FFCV raw", partial(ffcv, "raw", training), needs="ffcv"),
        ]
        targets = [
            *(Target(name, "DALI on CPU", 1) for name in ("stoker cold", "stoker cache=False")),
            Target("stoker, half cached", "DALI on CPU", 1),
            Target("stoker", BEST_TORCH, 5),
            Target("stoker", "FFCV raw", 1),
        ]
    return Workload(contenders, targets, verified_batches=2, samples=COUNT)


def second_run():
    """A new loader, with nothing in memory, over a directory that an earlier one has filled."""
    dataset = folder("eval")
    on_disk = partial(Cache, "2GB", scratch() / "disk")
    contenders = [cold("stoker", dataset, BATCH, on_disk), cold("stoker cold", dataset, BATCH)]
    return Workload(contenders, [Target("stoker", "stoker cold", 1)], None, 2, samples=COUNT)


def tenth():
    """The data is ten times the cache. The footprint is what counts."""
    dataset = folder("train")
    contenders = [
        warm_only("stoker", dataset, BATCH, cache=DECODED_BYTES // 10),
        warm_only("stoker cache=False", dataset, BATCH, cache=False),
    ]
    budget = ("stoker", "stoker cache=False", DECODED_BYTES // 10)
    return Workload(contenders, verified_batches=2, samples=COUNT, memory_budget=budget)


def train():
    dataset = folder("train")
    layers = [nn.Conv2d(3, 16, 8, 8), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU()]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 5))
    consume = trainer(model)
    limit = Contender("one repeated batch", lambda: [next(iter(TorchLoader(dataset, BATCH)))] * 31)
    sweep = torch_sweep(dataset, BATCH, (2,), shuffle=True)
    return Workload([warm_only("stoker", dataset, BATCH), *sweep, limit], [], consume, 2, COUNT)


WORKLOADS = {
    "photos": partial(photos, "train"),
    **{f"photos-{recipe}": partial(photos, recipe) for recipe in ("eval", "jitter", "randaugment")},
    "photos-disk": second_run,
    "photos-tenth": tenth,
    "train-photos": train,
}
