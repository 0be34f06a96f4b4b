"""Files, read by Pillow, OpenCV, torchvision and NumPy."""

import os
from pathlib import Path

import cv2
import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset
from torchvision import datasets, transforms
from torchvision.io import ImageReadMode, read_image
from torchvision.transforms import v2

from benchmarks.gallery.materials import exhibit

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Files(Dataset):
    def __init__(self, m):
        self.df, self.root, self.size = m.catalogue, str(m.folder), m.side
        self.paths, self.labels = m.paths, m.labels
        to_tensor = [transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
        crop = [transforms.RandomResizedCrop(m.side), transforms.RandomHorizontalFlip()]
        self.transform = transforms.Compose([*crop, *to_tensor])
        self.to_tensor = transforms.Compose(to_tensor)

    def __len__(self):
        return len(self.paths)


@exhibit("whole")
class PathsAndLabels(Files):
    def __getitem__(self, idx):
        image = Image.open(self.paths[idx]).convert("RGB")
        if self.transform:
            image = self.transform(image)
        return image, self.labels[idx]


@exhibit("whole")
class NamesInFrame(Files):
    def __getitem__(self, index):
        name = self.df.iloc[index, 0]
        image = Image.open(os.path.join(self.root, name + ".jpg"))
        return self.transform(image), torch.tensor(int(self.df.iloc[index, 1])), name


@exhibit("whole")
class WithBlock(Files):
    def load(self, name):
        with Image.open(Path(self.root) / f"{name}.jpg") as image:
            return image.convert("RGB")

    def __getitem__(self, index):
        row = self.df.loc[index]
        return {"image": self.transform(self.load(row.image_id)), "label": row.label}


@exhibit("whole")
class PillowByHand(Files):
    def __getitem__(self, index):
        image = Image.open(self.paths[index]).convert("L").resize((self.size, self.size))
        pixels = np.array(image, dtype=np.float32) / 255
        return torch.tensor(pixels).unsqueeze(0), self.labels[index]


@exhibit("whole")
class OpenCvFrames(Files):
    def __getitem__(self, index):
        image = cv2.imread(self.paths[index])
        if image is None:
            raise FileNotFoundError(self.paths[index])
        image = cv2.resize(cv2.cvtColor(image, cv2.COLOR_BGR2RGB), (self.size, self.size))
        return torch.from_numpy(image).permute(2, 0, 1).float() / 255


@exhibit("whole")
class NormalisedInNumpy(Files):
    def __getitem__(self, index):
        image = cv2.imread(f"{self.root}/{self.df['image_id'][index]}.jpg")[:, :, ::-1]
        image = cv2.resize(image, (self.size, self.size), interpolation=cv2.INTER_AREA) / 255.0
        image = (image - np.array(MEAN)) / np.array(STD)
        return np.transpose(image, (2, 0, 1)).astype(np.float32), self.df["label"][index]


@exhibit("whole")
class OpenCvThenPil(Files):
    def __getitem__(self, index):
        image = cv2.cvtColor(cv2.imread(self.paths[index]), cv2.COLOR_BGR2RGB)
        return self.transform(Image.fromarray(image)), self.labels[index]


@exhibit("whole")
class OpenCvThenToTensor(Files):
    def __getitem__(self, index):
        image = cv2.resize(cv2.imread(self.paths[index]), (self.size, self.size))
        return self.to_tensor(image), self.labels[index]


@exhibit("whole")
class ImageAndMask(Files):
    def __getitem__(self, index):
        size = (self.size, self.size)
        image = Image.open(self.paths[index]).convert("RGB").resize(size, Image.BILINEAR)
        mask = Image.open(self.paths[index].replace(".jpg", ".png")).resize(size, Image.NEAREST)
        mask = np.array(mask)
        mask[mask == 255] = 1
        return self.to_tensor(image), torch.from_numpy(mask).long()


@exhibit("whole")
class TorchvisionIo(Files):
    def __init__(self, m):
        super().__init__(m)
        self.resize = v2.Resize((m.side, m.side), antialias=True)

    def __getitem__(self, idx):
        image = self.resize(read_image(self.paths[idx], ImageReadMode.RGB))
        return image.float().div(255), self.labels[idx]


@exhibit("whole")
class Spectrograms(Files):
    def __getitem__(self, index):
        spectrogram = np.load(self.paths[index].replace(".jpg", ".npy"))
        spectrogram = (spectrogram - spectrogram.mean()) / (spectrogram.std() + 1e-6)
        return torch.tensor(spectrogram[None]), self.labels[index]


@exhibit("whole")
class FolderWithPaths(datasets.ImageFolder):
    def __init__(self, m):
        datasets.VisionDataset.__init__(self, m.folder, transform=Files(m).transform)
        self.loader = datasets.folder.default_loader
        self.imgs = self.samples = list(zip(m.paths, m.labels, strict=True))

    def __getitem__(self, index):
        return (*super().__getitem__(index), self.imgs[index][0])


@exhibit("start kept")
class TwoViews(Files):
    def __getitem__(self, index):
        image = Image.open(self.paths[index]).convert("RGB")
        return self.transform(image), self.transform(image)


@exhibit("start kept")
class WithAlbumentations(Files):
    def __init__(self, m):
        import albumentations as A

        super().__init__(m)
        crop = A.RandomResizedCrop((m.side, m.side))
        self.transform = A.Compose([crop, A.HorizontalFlip(), A.Normalize(), A.ToTensorV2()])

    def __getitem__(self, index):
        image = cv2.imread(self.paths[index])
        image = cv2.cvtColor(image, cv2.COLOR_BGR2RGB)
        if self.transform is not None:
            image = self.transform(image=image)["image"]
        return image, torch.tensor(self.labels[index]).long()


@exhibit("start kept")
class MaskWithAlbumentations(WithAlbumentations):
    def __getitem__(self, index):
        image = np.array(Image.open(self.paths[index]).convert("RGB"))
        mask = cv2.imread(self.paths[index][:-4] + ".png", cv2.IMREAD_GRAYSCALE)
        augmented = self.transform(image=image, mask=mask)
        return augmented["image"], augmented["mask"].unsqueeze(0)


class Cutout:
    def __call__(self, image):
        for _ in range(2):
            y, x = np.random.randint(image.shape[1], size=2)
            image[:, y : y + 8, x : x + 8] = 0
        return image


@exhibit("start kept")
class OwnTransform(PathsAndLabels):
    def __init__(self, m):
        super().__init__(m)
        self.transform.transforms.append(Cutout())


@exhibit("kept")
class Boxes(Files):
    def __getitem__(self, index):
        image = Image.open(self.paths[index]).convert("RGB")
        width, height = image.size
        box = [10 / width, 20 / height, self.labels[index] / width, 0.5]
        return self.to_tensor(image.resize((self.size, self.size))), box
