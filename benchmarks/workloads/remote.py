"""The photos behind 30 ms a request: fetched by a user's Dataset, and in tar shards."""

import io
import os
import shutil
import tarfile
import tempfile
from functools import cache, partial
from unittest import mock

import boto3
import fsspec
import requests
import torch
from PIL import Image
from torchvision import transforms

from benchmarks.harness import (
    BEST_PEER,
    BEST_TORCH,
    Contender,
    Target,
    TorchLoader,
    Workload,
    cold,
    scratch,
    torch_sweep,
    warm_only,
)
from benchmarks.store import Store
from benchmarks.workloads.photos import BATCH, COUNT, DECODED_BYTES, RECIPES, photo_folder
from stoker import Cache
from stoker.sources import Shards

BUCKET, SHARDS = "photos", 16
TRANSFORM = transforms.Compose(RECIPES["train"])


@cache
def store():
    return Store(scratch())


@cache
def labelled():
    """Each copy gets a comment of its own, as equal bytes would be decoded only once."""
    root = shutil.copytree(photo_folder(), scratch() / BUCKET)
    paths = sorted(root.glob("*/*.jpg"))
    for number, path in enumerate(paths):
        data = path.read_bytes()
        path.write_bytes(data[:2] + b"\xff\xfe\x00\x06%04d" % number + data[2:])
    classes = sorted({path.parent.name for path in paths})
    return [(path, classes.index(path.parent.name)) for path in paths]


class Photos(torch.utils.data.Dataset):
    def __init__(self):
        self.url, self.bucket = store().url, BUCKET
        self.samples = [(f"{path.parent.name}/{path.name}", label) for path, label in labelled()]
        self.transform = TRANSFORM

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        key, label = self.samples[index]
        image = Image.open(io.BytesIO(self.download(key))).convert("RGB")
        return self.transform(image), label


class ByRequests(Photos):
    def download(self, key):
        response = requests.get(f"{self.url}/{self.bucket}/{key}", timeout=30)
        response.raise_for_status()
        return response.content


class BySession(Photos):
    def __init__(self):
        super().__init__()
        self.session = requests.Session()

    def download(self, key):
        return self.session.get(f"{self.url}/{self.bucket}/{key}", timeout=30).content


class ByBoto3(Photos):
    def __init__(self):
        super().__init__()
        self.client = boto3.client("s3")

    def download(self, key):
        return self.client.get_object(Bucket=self.bucket, Key=key)["Body"].read()


class ByFsspec(Photos):
    def download(self, key):
        with fsspec.open(f"s3://{self.bucket}/{key}", "rb") as file:
            return file.read()


def remote(cls, has_listing):
    """torch has a Dataset of its own, as its workers must not inherit an open connection."""
    dataset = cls()
    ours = partial(warm_only, dataset=dataset, batch_size=BATCH)
    contenders = [
        ours("stoker"),
        ours("stoker revalidate=False", cache=Cache("3GB", revalidate=False)),
        ours("stoker, a third fits", cache=DECODED_BYTES // 3),
        cold("stoker cold", dataset, BATCH),
        *torch_sweep(cls(), BATCH, (16, 32), shuffle=True),
    ]
    targets = [
        Target("stoker cold", BEST_TORCH, 1),
        Target("stoker", BEST_TORCH, 15 if has_listing else 3),
        Target("stoker revalidate=False", BEST_TORCH, 15),
    ]
    return Workload(contenders, targets, None, 1, COUNT, None, False, store().requests)


@cache
def shard_folder():
    (folder := scratch() / "shards").mkdir()
    # Mixed, as the peers shuffle only within a buffer or a chunk.
    order = torch.randperm(COUNT, generator=torch.Generator().manual_seed(0)).tolist()
    for shard in range(SHARDS):
        with tarfile.open(folder / f"{shard:02}.tar", "w") as archive:
            for number in order[shard::SHARDS]:
                path, label = labelled()[number]
                for suffix, data in (("cls", b"%d" % label), ("jpg", path.read_bytes())):
                    info = tarfile.TarInfo(f"{number:06}.{suffix}")
                    info.size = len(data)
                    archive.addfile(info, io.BytesIO(data))
    return folder


def decode(sample):
    return TRANSFORM(Image.open(io.BytesIO(sample["jpg"])).convert("RGB")), int(sample["cls"])


def webdataset(pattern, workers):
    import webdataset

    samples = webdataset.WebDataset(pattern, shardshuffle=SHARDS).shuffle(250).map(decode)
    return TorchLoader(samples, BATCH, num_workers=workers, persistent_workers=True)


def encoded(number):
    path, label = labelled()[number]
    return {"jpg": path.read_bytes(), "cls": label}


@cache
def litdata_folder():
    from litdata.streaming.cache import Cache as Writer

    (folder := scratch() / "litdata" / "photos").mkdir(parents=True)
    writer = Writer(str(folder), chunk_size=COUNT // SHARDS)
    for number in range(COUNT):
        writer[number] = encoded(number)
    writer.done()
    writer.merge()
    return folder


class LitData:
    """It keeps the chunks that it downloads, so only its first epoch makes requests."""

    def __init__(self, is_remote, workers):
        os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
        folder = litdata_folder()
        self.source = "s3://litdata/photos" if is_remote else str(folder)
        self.workers, self.loader = workers, None

    def __iter__(self):
        import litdata

        # It has no setting for an endpoint without TLS.
        litdata.streaming.downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True
        if self.loader is None:
            chunks = tempfile.mkdtemp(dir=scratch())
            options = {"cache_dir": chunks} if "://" in self.source else {}
            dataset = litdata.StreamingDataset(
                self.source, shuffle=True, transform=decode, **options
            )
            self.loader = litdata.StreamingDataLoader(
                dataset, batch_size=BATCH, num_workers=self.workers
            )
        return iter(self.loader)


class Unindexed:
    """The very first epoch: it has no index either."""

    def __init__(self, pattern):
        self.pattern = pattern

    def __iter__(self):
        shutil.rmtree(scratch() / "home" / "shard-indexes-1", ignore_errors=True)
        return iter(warm_only("", shards_at(self.pattern), BATCH, cache="6GB").make())


def shards_at(pattern):
    """Its index goes to the scratch folder."""
    with mock.patch.dict(os.environ, STOKER_CACHE_DIR=str(scratch() / "home")):
        return Shards(pattern, transform=decode)


def shards(is_remote):
    """The targets are against the best of all peers, torch's loader on `Shards` among them."""
    folder = shard_folder()
    pattern = f"{f'{store().url}/shards' if is_remote else folder}/{{00..{SHARDS - 1}}}.tar"
    dataset = shards_at(pattern)
    peers = [
        *(
            Contender(
                f"WebDataset w={count}", partial(webdataset, pattern, count), True, "webdataset"
            )
            for count in (2, 4)
        ),
        *(
            Contender(f"LitData w={count}", partial(LitData, is_remote, count), True, "litdata")
            for count in (2, 4)
        ),
    ]
    contenders = [
        warm_only("stoker", dataset, BATCH),
        cold("stoker cold", dataset, BATCH),
        Contender("stoker cold, with indexing", partial(Unindexed, pattern)),
        warm_only("stoker cache=False", dataset, BATCH, cache=False),
        *torch_sweep(dataset, BATCH, (16,) if is_remote else (2,), shuffle=True),
        *peers,
    ]
    targets = [Target("stoker cold", BEST_PEER, 1.5), Target("stoker", BEST_PEER, 10)]
    return Workload(contenders, targets, None, 1, COUNT, None, False, store().requests)


WORKLOADS = {
    "remote": partial(remote, ByRequests, False),
    "remote-session": partial(remote, BySession, False),
    "remote-boto3": partial(remote, ByBoto3, True),
    "remote-fsspec": partial(remote, ByFsspec, True),
    "shards": partial(shards, True),
    "shards-local": partial(shards, False),
}
