"""Text, sound and medical images, in Datasets that are written as their users write them."""

import glob
import random
from functools import partial

import cv2
import numpy as np
import pydicom
import torch
from pydicom.pixels import apply_voi_lut
from torch.utils.data import Dataset

from benchmarks.harness import (
    BEST_TORCH,
    Contender,
    Target,
    TorchLoader,
    Workload,
    scratch,
    torch_sweep,
    warm_only,
)
from benchmarks.workloads import dicom, overheads, unknown_code


def against_torch(dataset, batch_size, ratio, cache="2GB", peers=(), **options):
    contenders = [warm_only("stoker", dataset, batch_size, cache=cache, **options), *peers]
    contenders += torch_sweep(dataset, batch_size, (0, 2), shuffle=True, **options)
    targets = [Target("stoker", BEST_TORCH, ratio), *(Target("stoker", p.name, 1) for p in peers)]
    return Workload(contenders, targets, verified_batches=2, samples=len(dataset))


def folder_for(name):
    (folder := scratch() / name).mkdir(exist_ok=True)
    return folder


class Reviews(Dataset):
    def __init__(self, texts, labels, tokenizer):
        self.texts, self.labels, self.tokenizer = texts, labels, tokenizer

    def __len__(self):
        return len(self.texts)

    def __getitem__(self, index):
        encoded = self.tokenizer(self.texts[index], truncation=True, max_length=256)
        encoded["label"] = self.labels[index]
        return encoded


def text():
    """BERT's pipeline, with 30,000 made-up words and pieces, so that nothing is downloaded."""
    from transformers import BertTokenizer, DataCollatorWithPadding

    rng = np.random.default_rng(0)
    letters = rng.choice(list("abcdefghijklmnopqrstuvwxyz"), (30_000, 7))
    words = list(dict.fromkeys("".join(row[: rng.integers(3, 8)]) for row in letters))
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ",", ".", "##s", "##ing", *words]
    tokenizer = BertTokenizer(vocab={token: number for number, token in enumerate(tokens)})
    endings = ["", "", "", "", "", "s", "ing", ",", "."]

    def review():
        count = rng.integers(60, 190)
        pairs = zip(rng.integers(len(words), size=count), rng.choice(endings, count), strict=True)
        return " ".join(words[word] + ending for word, ending in pairs)

    dataset = Reviews(
        [review() for _ in range(8000)], rng.integers(2, size=8000).tolist(), tokenizer
    )
    return against_torch(dataset, 32, 40, collate_fn=DataCollatorWithPadding(tokenizer))


class Sounds(Dataset):
    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        import librosa

        wave, rate = librosa.load(self.paths[index], sr=16_000)
        mel = librosa.power_to_db(librosa.feature.melspectrogram(y=wave, sr=rate, n_mels=128))
        start = random.randint(0, mel.shape[1] - 128)
        return torch.from_numpy(mel[:, start : start + 128]).unsqueeze(0), index % 10


def audio():
    import soundfile

    rng, time = np.random.default_rng(0), np.arange(441_000) / 44_100
    paths = [str(folder_for("audio") / f"{number}.flac") for number in range(320)]
    for path in paths:
        tone = np.sin(time * rng.uniform(600, 9000)) * 0.3 + rng.normal(0, 0.02, len(time))
        soundfile.write(path, tone, 44_100)
    return against_torch(Sounds(paths), 16, 30)


class Volumes(Dataset):
    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        import nibabel
        from scipy import ndimage

        volume = nibabel.load(self.paths[index]).get_fdata()
        volume = ndimage.zoom(volume, [96 / side for side in volume.shape], order=1)
        volume = ((volume - volume.mean()) / volume.std()).astype(np.float32)
        if random.random() < 0.5:
            volume = np.flip(volume, 0).copy()
        return torch.from_numpy(volume)[None], index % 2


def scans():
    import nibabel

    rng = np.random.default_rng(0)
    paths = [str(folder_for("scans") / f"{number}.nii.gz") for number in range(32)]
    for path in paths:
        voxels = rng.integers(0, 900, (20, 20, 15)).repeat(8, 0).repeat(8, 1).repeat(8, 2)
        voxels += rng.integers(0, 16, voxels.shape)
        nibabel.save(nibabel.Nifti1Image(voxels.astype(np.int16), np.eye(4)), path)
    return paths


def volumes():
    return against_torch(Volumes(scans()), 2, 10)


def volumes_monai():
    from monai import data, transforms

    steps = transforms.Compose(
        [
            transforms.LoadImaged("image", ensure_channel_first=True),
            transforms.Resized("image", (96, 96, 96), mode="trilinear"),
            transforms.NormalizeIntensityd("image"),
            transforms.RandFlipd("image", 0.5, 0),
        ]
    )
    files = [{"image": path, "label": number % 2} for number, path in enumerate(scans())]
    options = {"collate_fn": data.list_data_collate}

    def cached():
        return TorchLoader(data.CacheDataset(files, steps, progress=False), 2, True, **options)

    peers = [Contender("MONAI's CacheDataset", cached)]
    return against_torch(data.Dataset(files, steps), 2, 10, peers=peers, **options)


def read_slice(path, size):
    file = pydicom.dcmread(path)
    pixels = apply_voi_lut(file.pixel_array, file)
    if file.PhotometricInterpretation == "MONOCHROME1":
        pixels = np.amax(pixels) - pixels
    pixels = pixels - np.min(pixels)
    if np.max(pixels) > 0:
        pixels = pixels / np.max(pixels)
    return cv2.resize((pixels * 255).astype(np.uint8), (size, size))


class Studies(Dataset):
    def __init__(self, folders):
        self.folders = folders

    def __len__(self):
        return len(self.folders)

    def __getitem__(self, index):
        paths = sorted(glob.glob(f"{self.folders[index]}/*.dcm"), key=dicom.slice_number)
        middle = len(paths) // 2
        volume = np.stack([read_slice(path, 224) for path in paths[middle - 16 : middle + 16]])
        return torch.from_numpy(volume)[None].float() / 255, index % 2


def dicom_own():
    folders = [f"{study}/{name}" for study in dicom.studies() for name in dicom.SEQUENCES]
    return against_torch(Studies(folders), 2, 10)


class Checked(Dataset):
    """Its `try` keeps it from a whole-batch plan."""

    def __init__(self, paths, flips):
        self.paths, self.flips = paths, flips

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        try:
            image = cv2.resize(cv2.imread(self.paths[index]), (224, 224))
        except cv2.error:
            image = np.zeros((224, 224, 3), np.uint8)
        if self.flips and random.random() < 0.5:
            image = cv2.flip(image, 1)
        return torch.from_numpy(image)


def small_cache(flips):
    """What would be kept is ten times the cache."""
    dataset = Checked(unknown_code.frame_files(), flips)
    size = len(dataset) * 224 * 224 * 3 // 10
    contenders = [
        warm_only(name, dataset, 32, cache=cache)
        for name, cache in (("stoker", size), ("stoker, no cache", False))
    ]
    contenders += torch_sweep(dataset, 32, (0, 2), shuffle=True)
    targets = [Target("stoker", BEST_TORCH, 0.9, overheads.EACH_ITER)]
    return Workload(
        contenders, targets, None, 2, len(dataset), ("stoker", "stoker, no cache", size)
    )


WORKLOADS = {
    "text": text,
    "audio": audio,
    "volumes": volumes,
    "volumes-monai": volumes_monai,
    "dicom-own": dicom_own,
    "small-cache": partial(small_cache, False),
    "small-cache-random": partial(small_cache, True),
}
