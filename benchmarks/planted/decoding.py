"""Large JPEG files, of which a small crop is used."""

from torch.utils.data import DataLoader
from torchvision import datasets, transforms
from training import arguments, train

if __name__ == "__main__":
    options = arguments()
    transform = transforms.Compose([transforms.CenterCrop(64), transforms.ToTensor()])
    loader = DataLoader(datasets.ImageFolder(options.photos, transform), batch_size=8, shuffle=True)
    train(loader, 3 * 64 * 64, options.epochs)
