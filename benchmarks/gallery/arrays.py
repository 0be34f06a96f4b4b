"""Arrays, lists, frames and series in memory."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch.utils.data import Dataset, Subset, TensorDataset
from torchvision import transforms

from benchmarks.gallery.materials import exhibit


class Rows(Dataset):
    def __init__(self, m):
        self.X, self.y = m.random(m.rows, 64), m.integers(10, m.rows)

    def __len__(self):
        return len(self.y)


@exhibit("whole")
class PlainPair(Rows):
    def __getitem__(self, idx):
        return self.X[idx], self.y[idx]


@exhibit("whole")
class TensorCalls(Rows):
    def __getitem__(self, idx):
        x = torch.tensor(self.X[idx], dtype=torch.float32)
        return x, torch.tensor(self.y[idx], dtype=torch.long)


@exhibit("whole")
class DictOfFloats(Rows):
    def __getitem__(self, item):
        return {
            "x": torch.tensor(self.X[item, :], dtype=torch.float),
            "y": torch.tensor(self.y[item], dtype=torch.float).unsqueeze(0),
        }


@exhibit("whole")
class Standardised(Rows):
    def __init__(self, m):
        super().__init__(m)
        self.X = self.X.astype(np.float64)
        self.mean, self.std = self.X.mean(0), self.X.std(0)

    def __getitem__(self, index):
        x = (self.X[index] - self.mean) / (self.std + 1e-8)
        return torch.from_numpy(x).float(), int(self.y[index])


@exhibit("whole")
class LegacyConstructors(Rows):
    def __getitem__(self, i):
        return torch.FloatTensor(self.X[i]), torch.LongTensor([self.y[i]])


@exhibit("whole")
class LastColumnIsTarget(Rows):
    def __init__(self, m):
        super().__init__(m)
        self.data = torch.from_numpy(self.X)

    def __getitem__(self, index):
        if torch.is_tensor(index):
            index = index.tolist()
        row = self.data[index]
        return row[:-1], row[-1]


@exhibit("whole")
class OptionalLabels(Rows):
    mode = "train"

    def __getitem__(self, idx):
        features = self.X[idx].reshape(1, 8, 8)
        if self.mode == "test" or self.y is None:
            return features
        return features, self.y[idx], idx


@exhibit("whole")
class OneHot(Rows):
    def __getitem__(self, idx):
        target = np.zeros(10, dtype=np.float32)
        target[self.y[idx]] = 1
        return self.X[idx], target


@exhibit("whole")
class MemoryMapped(Rows):
    def __init__(self, m):
        super().__init__(m)
        np.save(m.folder / "features.npy", self.X)
        self.X = np.load(m.folder / "features.npy", mmap_mode="r")

    def __getitem__(self, index):
        return torch.from_numpy(np.array(self.X[index])), self.y[index]


@exhibit("whole")
class ScaledImages(Rows):
    def __init__(self, m):
        super().__init__(m)
        self.X = m.integers(256, m.rows, 32, 32, 3, dtype=np.uint8)

    def __getitem__(self, index):
        image = self.X[index].astype(np.float32)
        image /= 255.0
        return torch.from_numpy(image).permute(2, 0, 1), self.y[index]


@exhibit("whole")
class ArrayThroughPil(ScaledImages):
    transform = transforms.Compose(
        [
            transforms.RandomCrop(32, padding=4),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize((0.5,), (0.25,)),
        ]
    )

    def __getitem__(self, index):
        img, target = Image.fromarray(self.X[index]), self.y[index]
        if self.transform is not None:
            img = self.transform(img)
        return img, target


@exhibit("whole")
class DigitsFromCsv(Dataset):
    def __init__(self, m):
        self.df = pd.DataFrame(m.integers(256, m.rows // 4, 785))
        self.transform = transforms.Compose(
            [transforms.ToPILImage(), transforms.RandomCrop(28, 2), transforms.ToTensor()]
        )

    def __len__(self):
        return self.df.shape[0]

    def __getitem__(self, index):
        image = self.df.iloc[index, 1:].values.astype(np.uint8).reshape((28, 28, 1))
        return self.transform(image), self.df.iloc[index, 0]


class Tabular(Dataset):
    def __init__(self, m):
        self.df = m.table.iloc[: m.rows // 4]
        self.features = [name for name in self.df.columns if name != "target"]

    def __len__(self):
        return len(self.df)


@exhibit("whole")
class FrameByRow(Tabular):
    def __getitem__(self, idx):
        row = self.df.iloc[idx]
        x = torch.tensor(row[self.features].values.astype(np.float32))
        return x, torch.tensor(row["target"], dtype=torch.float32)


@exhibit("whole")
class FrameByLabel(Tabular):
    def __getitem__(self, idx):
        return self.df.loc[idx, self.features].to_numpy(), self.df.loc[idx, "target"]


@exhibit("whole")
class FrameValues(Tabular):
    def __getitem__(self, idx):
        return self.df[self.features].values[idx], self.df.target.values[idx]


class Series(Dataset):
    seq_len, horizon, stride = 96, 24, 2

    def __init__(self, m):
        self.series = m.random(m.rows * self.stride + 200, 7)
        self.count = m.rows

    def __len__(self):
        return self.count


@exhibit("whole")
class SlidingWindow(Series):
    def __getitem__(self, i):
        return self.series[i : i + self.seq_len], self.series[i + self.seq_len, 0]


@exhibit("whole")
class Forecast(Series):
    def __getitem__(self, index):
        s_begin = index * self.stride
        s_end = s_begin + self.seq_len
        r_end = s_end + self.horizon
        seq_x, seq_y = self.series[s_begin:s_end], self.series[s_end:r_end, -1:]
        return torch.FloatTensor(seq_x).T, torch.FloatTensor(seq_y)


@exhibit("whole")
class NextToken(Series):
    def __init__(self, m):
        self.tokens, self.count = m.integers(50_000, m.rows + 200, dtype=np.uint16), m.rows

    def __getitem__(self, idx):
        chunk = torch.from_numpy(self.tokens[idx : idx + 129].astype(np.int64))
        return chunk[:-1], chunk[1:]


@exhibit("whole")
class Encodings(Dataset):
    def __init__(self, m):
        ids = m.integers(30_000, m.rows, 128)
        self.encodings = {"input_ids": ids.tolist(), "attention_mask": (ids % 2).tolist()}
        self.labels = m.integers(2, m.rows).tolist()

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, idx):
        item = {key: torch.tensor(val[idx]) for key, val in self.encodings.items()}
        item["labels"] = torch.tensor(self.labels[idx])
        return item


@exhibit("whole")
class TensorEncodings(Encodings):
    def __init__(self, m):
        super().__init__(m)
        self.encodings = {key: torch.tensor(val) for key, val in self.encodings.items()}

    def __getitem__(self, idx):
        return {key: val[idx].clone().detach() for key, val in self.encodings.items()}


@exhibit("whole")
class Ratings(Dataset):
    def __init__(self, m):
        pairs = m.integers(999, m.rows, 2).tolist()
        self.records = [{"user": u, "item": i, "rating": u / 200, "id": f"r{i}"} for u, i in pairs]

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        record = self.records[index]
        rating = torch.tensor(record["rating"], dtype=torch.float)
        return torch.tensor(record["user"]), torch.tensor(record["item"]), rating, record["id"]


@dataclass
class Example:
    features: np.ndarray
    label: str


@exhibit("whole")
class Examples(Rows):
    def __init__(self, m):
        super().__init__(m)
        self.examples = [Example(x, "abc"[y % 3]) for x, y in zip(self.X, self.y, strict=True)]
        self.label2id = {"a": 0, "b": 1, "c": 2}

    def __getitem__(self, i):
        example = self.examples[i]
        return torch.tensor(example.features), torch.tensor(self.label2id[example.label])


@exhibit("whole")
class WithIndex(TensorDataset):
    def __init__(self, m):
        super().__init__(torch.tensor(m.random(m.rows, 64)), torch.tensor(m.integers(9, m.rows)))

    def __getitem__(self, index):
        data, target = super().__getitem__(index)
        return data, target, index


@exhibit("whole")
class LambdaOverSubset(Dataset):
    def __init__(self, m):
        self.subset = Subset(PlainPair(m), np.arange(m.rows)[::-1].copy())
        self.transform = transforms.Compose(
            [torch.from_numpy, transforms.Lambda(lambda x: x * 2 - 1)]
        )

    def __len__(self):
        return len(self.subset)

    def __getitem__(self, index):
        x, y = self.subset[index]
        if self.transform:
            x = self.transform(x)
        return x, y
