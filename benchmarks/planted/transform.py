"""One costly transform among cheap ones."""

import numpy as np
from PIL import Image, ImageFilter
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms
from training import arguments, train


class Despeckle:
    def __call__(self, image):
        return image.filter(ImageFilter.MedianFilter(7))


class Pictures(Dataset):
    def __init__(self, transform):
        self.pixels = np.random.default_rng(0).integers(0, 256, (480, 32, 32, 3), dtype=np.uint8)
        self.transform = transform

    def __len__(self):
        return len(self.pixels)

    def __getitem__(self, index):
        return self.transform(Image.fromarray(self.pixels[index])), index % 10


if __name__ == "__main__":
    steps = [transforms.RandomHorizontalFlip(), Despeckle(), transforms.ToTensor()]
    loader = DataLoader(Pictures(transforms.Compose(steps)), batch_size=16, shuffle=True)
    train(loader, 3 * 32 * 32, arguments().epochs)
