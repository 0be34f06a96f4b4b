"""The augmentation recipes of real training scripts, written as their users write them."""

import os
import random
from functools import cache, partial

import cv2
import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFilter, ImageOps
from torch.utils.data import Dataset
from torchvision import datasets, transforms, tv_tensors
from torchvision.io import decode_image
from torchvision.transforms import InterpolationMode, v2
from torchvision.transforms import functional as F

from benchmarks.harness import (
    BEST_TORCH,
    Contender,
    Target,
    Workload,
    cold,
    scratch,
    torch_sweep,
    warm_only,
)
from benchmarks.workloads import photos
from stoker.memory.limits import cores

# Importing albumentations would ask PyPI for its newest version.
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"

MEAN, STD = photos.MEAN.tolist(), photos.STD.tolist()
CLASSES, IGNORED = 21, 255
TIMM_COUNT, TIMM_BATCH = 1536, 64


def listing(count):
    """Paths and labels."""
    return datasets.ImageFolder(photos.photo_folder(count)).samples


@cache
def objects(count):
    """For each photo: its path, its size, and the boxes and labels of one to six things in it."""
    rng, records = np.random.default_rng(0), []
    for path, _ in listing(count):
        with Image.open(path) as photo:
            size = photo.size
        number = rng.integers(1, 7)
        corners = rng.uniform(0, 0.5, (number, 2))
        boxes = np.hstack([corners, corners + rng.uniform(0.1, 0.5, (number, 2))]) * (size * 2)
        labels = rng.integers(1, CLASSES, number)
        records.append((path, size, boxes.round().tolist(), labels.tolist()))
    return records


@cache
def masked(count, mode):
    """Paths of photos and of their PNG masks, with an ignored rim round each thing as in VOC."""
    (folder := scratch() / f"masks-{mode}-{count}").mkdir()
    palette, pairs = np.random.default_rng(0).bytes(768), []
    for number, (path, size, boxes, labels) in enumerate(objects(count)):
        mask = Image.new(mode, size)
        if mode == "P":
            mask.putpalette(palette)
        for box, label in zip(boxes, labels, strict=True):
            ImageDraw.Draw(mask).ellipse(box, label, IGNORED, 3)
        mask.save(mask_path := str(folder / f"{number:04}.png"))
        pairs.append((path, mask_path))
    return pairs


class Classification(Dataset):
    def __init__(self, samples, transform):
        self.samples, self.transform = samples, transform

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        path, label = self.samples[index]
        image = cv2.cvtColor(cv2.imread(path), cv2.COLOR_BGR2RGB)
        return self.transform(image=image)["image"], label


class Segmentation(Classification):
    def __getitem__(self, index):
        image_path, mask_path = self.samples[index]
        image = cv2.cvtColor(cv2.imread(image_path), cv2.COLOR_BGR2RGB)
        mask = cv2.imread(mask_path, cv2.IMREAD_GRAYSCALE)
        augmented = self.transform(image=image, mask=mask)
        return augmented["image"], augmented["mask"].long()


def albumentations_recipe():
    import albumentations as A
    from albumentations.pytorch import ToTensorV2

    return A.Compose(
        [
            A.RandomResizedCrop((224, 224)),
            A.HorizontalFlip(),
            A.Affine(scale=(0.9, 1.1), translate_percent=(-0.06, 0.06), rotate=(-15, 15)),
            A.RandomBrightnessContrast(),
            A.CoarseDropout(),
            A.Normalize(MEAN, STD),
            ToTensorV2(),
        ]
    )


def albumentations():
    return Classification(listing(1536), albumentations_recipe()), 64, {}


def albumentations_mask():
    return Segmentation(masked(1024, "L"), albumentations_recipe()), 32, {}


def timm():
    from timm.data import ImageDataset, create_transform

    transform = create_transform(224, True, auto_augment="rand-m9-mstd0.5-inc1", re_prob=0.25)
    return ImageDataset(str(photos.photo_folder(TIMM_COUNT)), transform=transform), TIMM_BATCH, {}


class DaliRandAugment:
    """timm applies each of two operations half the time, so one for every image is the same work.
    DALI has no noise on the magnitude, and its operations differ a little."""

    def __init__(self):
        from nvidia.dali import fn, pipeline_def, types
        from nvidia.dali.auto_aug.rand_augment import rand_augment

        root = str(photos.photo_folder(TIMM_COUNT))
        mean, std = list(photos.MEAN * 255), list(photos.STD * 255)

        @pipeline_def(
            batch_size=TIMM_BATCH, num_threads=cores(), device_id=None, enable_conditionals=True
        )
        def pipeline():
            files, labels = fn.readers.file(file_root=root, shuffle_after_epoch=True)
            images = fn.decoders.image_random_crop(files, random_area=[0.08, 1], num_attempts=10)
            images = rand_augment(fn.resize(images, size=[224, 224]), n=1, m=27)
            if fn.random.coin_flip(probability=0.25):
                sides = fn.random.uniform(range=[0.14, 0.58], shape=[2])
                corner = fn.random.uniform(range=[0, 1], shape=[2]) * (1 - sides)
                images = fn.erase(
                    images, anchor=corner, shape=sides, normalized=True, fill_value=mean
                )
            options = {"mean": mean, "std": std, "dtype": types.FLOAT}
            return fn.crop_mirror_normalize(images, mirror=fn.random.coin_flip(), **options), labels

        self.pipeline = pipeline()
        self.pipeline.build()

    def __iter__(self):
        # In its favour: no copy into a tensor, and two batches are ready before the epoch is timed.
        return (self.pipeline.run() for _ in range(TIMM_COUNT // TIMM_BATCH))


class Blur:
    def __init__(self, p, radii=(0.1, 2.0)):
        self.p, self.radii = p, radii

    def __call__(self, image):
        if random.random() >= self.p:
            return image
        return image.filter(ImageFilter.GaussianBlur(random.uniform(*self.radii)))


class Solarise:
    def __init__(self, p):
        self.p = p

    def __call__(self, image):
        return ImageOps.solarize(image) if random.random() < self.p else image


class MultiCrop:
    """Two large views of an image, and some small ones."""

    def __init__(self, small_views):
        self.small_views = small_views
        self.first = self.view(224, (0.4, 1.0), Blur(1.0))
        self.second = self.view(224, (0.4, 1.0), Blur(0.1), Solarise(0.2))
        self.small = self.view(96, (0.05, 0.4), Blur(0.5))

    @staticmethod
    def view(size, scale, *effects):
        return transforms.Compose(
            [
                transforms.RandomResizedCrop(size, scale, interpolation=InterpolationMode.BICUBIC),
                transforms.RandomHorizontalFlip(),
                transforms.RandomApply([transforms.ColorJitter(0.4, 0.4, 0.2, 0.1)], p=0.8),
                transforms.RandomGrayscale(p=0.2),
                *effects,
                transforms.ToTensor(),
                transforms.Normalize(MEAN, STD),
            ]
        )

    def __call__(self, image):
        views = [self.first(image), self.second(image)]
        for _ in range(self.small_views):
            views.append(self.small(image))
        return views


def multi_crop():
    return datasets.ImageFolder(photos.photo_folder(256), MultiCrop(8)), 16, {}


class Together:
    def __init__(self, *steps):
        self.steps = steps

    def __call__(self, image, target):
        for step in self.steps:
            image, target = step(image, target)
        return image, target


class ResizeBoth:
    def __init__(self, shortest, longest):
        self.shortest, self.longest = shortest, longest

    def __call__(self, image, mask):
        side = random.randint(self.shortest, self.longest)
        return F.resize(image, side), F.resize(mask, side, InterpolationMode.NEAREST)


class FlipBoth:
    def __call__(self, image, mask):
        if random.random() < 0.5:
            return F.hflip(image), F.hflip(mask)
        return image, mask


class CropBoth:
    def __init__(self, side):
        self.side = side

    def __call__(self, image, mask):
        if min(image.size) < self.side:
            padding = [0, 0, max(self.side - image.width, 0), max(self.side - image.height, 0)]
            image, mask = F.pad(image, padding), F.pad(mask, padding, fill=IGNORED)
        window = transforms.RandomCrop.get_params(image, (self.side, self.side))
        return F.crop(image, *window), F.crop(mask, *window)


class BothToTensor:
    def __call__(self, image, mask):
        return F.to_tensor(image), torch.from_numpy(np.array(mask)).long()


class NormaliseImage:
    def __init__(self, mean, std):
        self.mean, self.std = mean, std

    def __call__(self, image, target):
        return F.normalize(image, self.mean, self.std), target


class Masks(Classification):
    def __getitem__(self, index):
        image_path, mask_path = self.samples[index]
        return self.transform(Image.open(image_path).convert("RGB"), Image.open(mask_path))


def paired():
    steps = ResizeBoth(160, 640), FlipBoth(), CropBoth(320), BothToTensor()
    return Masks(masked(1024, "P"), Together(*steps, NormaliseImage(MEAN, STD))), 16, {}


class ResizeWithBoxes:
    def __init__(self, sides):
        self.sides = sides

    def __call__(self, image, target):
        resized = F.resize(image, random.choice(self.sides))
        across, down = resized.width / image.width, resized.height / image.height
        target["boxes"] = target["boxes"] * torch.tensor([across, down, across, down])
        return resized, target


class FlipWithBoxes:
    def __call__(self, image, target):
        if random.random() < 0.5:
            image = F.hflip(image)
            target["boxes"][:, [0, 2]] = image.width - target["boxes"][:, [2, 0]]
        return image, target


class CropWithBoxes:
    def __init__(self, side):
        self.side = side

    def __call__(self, image, target):
        top, left, height, width = transforms.RandomCrop.get_params(image, (self.side, self.side))
        boxes = (target["boxes"] - torch.tensor([left, top, left, top])).clamp(0, self.side)
        visible = (boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])
        target = {"boxes": boxes[visible], "labels": target["labels"][visible]}
        return F.crop(image, top, left, height, width), target


class ImageToTensor:
    def __call__(self, image, target):
        return F.to_tensor(image), target


class Boxes(Classification):
    def __getitem__(self, index):
        path, _, boxes, labels = self.samples[index]
        target = {"boxes": torch.tensor(boxes), "labels": torch.tensor(labels)}
        return self.transform(Image.open(path).convert("RGB"), target)


def collate_boxes(batch):
    images, targets = zip(*batch, strict=True)
    return torch.stack(images), list(targets)


def paired_boxes():
    steps = ResizeWithBoxes([320, 352, 384, 416, 448, 480]), FlipWithBoxes(), CropWithBoxes(320)
    transform = Together(*steps, ImageToTensor(), NormaliseImage(MEAN, STD))
    return Boxes(objects(640), transform), 16, {"collate_fn": collate_boxes}


class TensorMasks(Classification):
    def __getitem__(self, index):
        image_path, mask_path = self.samples[index]
        image = tv_tensors.Image(decode_image(image_path, mode="RGB"))
        return self.transform(image, tv_tensors.Mask(Image.open(mask_path)))


def paired_v2():
    dtypes = {tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64}
    transform = v2.Compose(
        [
            v2.RandomResize(160, 640),
            v2.RandomHorizontalFlip(),
            v2.RandomCrop(320, pad_if_needed=True, fill={tv_tensors.Mask: IGNORED, "others": 0}),
            v2.ToDtype(dtypes, scale=True),
            v2.Normalize(MEAN, STD),
        ]
    )
    return TensorMasks(masked(640, "P"), transform), 16, {}


def photos_torch_rng():
    transform = transforms.Compose(photos.RECIPES["train"])
    return datasets.ImageFolder(photos.photo_folder(1536), transform), 64, {"rng": "torch"}


# Each returns a Dataset, its batch size, and Stoker's options. All but `rng` are torch's too.
DATASETS = {
    "albumentations": albumentations,
    "albumentations-mask": albumentations_mask,
    "timm": timm,
    "multi-crop": multi_crop,
    "paired": paired,
    "paired-boxes": paired_boxes,
    "paired-v2": paired_v2,
    "photos-torch-rng": photos_torch_rng,
}


def against_torch(name, ratio, uncached_ratio=1.5):
    dataset, batch_size, options = DATASETS[name]()
    ours = partial(warm_only, dataset=dataset, batch_size=batch_size, **options)
    contenders, targets = [ours("stoker")], [Target("stoker", BEST_TORCH, ratio)]
    if uncached_ratio:
        contenders.append(ours("stoker cache=False", cache=False))
        targets.append(Target("stoker cache=False", BEST_TORCH, uncached_ratio))
    options.pop("rng", None)
    contenders += torch_sweep(dataset, batch_size, (0, 2), shuffle=True, **options)
    return Workload(contenders, targets, verified_batches=2, samples=len(dataset))


def timm_and_peers():
    workload = against_torch("timm", 3.5)
    dataset, batch_size, _ = timm()
    workload.contenders[2:2] = [
        cold("stoker cold", dataset, batch_size),
        Contender("DALI on CPU", DaliRandAugment, needs="nvidia.dali"),
    ]
    workload.targets += [Target("stoker cold", BEST_TORCH, 1.5), Target("stoker", "DALI on CPU", 1)]
    return workload


WORKLOADS = {
    "albumentations": partial(against_torch, "albumentations", 4),
    "albumentations-mask": partial(against_torch, "albumentations-mask", 4),
    "timm": timm_and_peers,
    "multi-crop": partial(against_torch, "multi-crop", 3),
    "paired": partial(against_torch, "paired", 3),
    "paired-boxes": partial(against_torch, "paired-boxes", 3),
    "paired-v2": partial(against_torch, "paired-v2", 3),
    "photos-torch-rng": partial(against_torch, "photos-torch-rng", 8, None),
}
