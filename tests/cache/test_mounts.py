import time

from support import assert_same, epoch, photo_folder
from torchvision import transforms

from stoker import DataLoader
from stoker.compiler.batch import image_files


def test_files_on_a_slow_mount_are_asked_for_many_at_once(tmp_path, monkeypatch):
    def slowed(call, counts):
        def slow(paths, *rest):
            running.append(None)
            counts.append(len(running))
            time.sleep(0.004 * len(paths)), running.pop()
            return call(paths, *rest)

        return slow

    running, stamping, reading = [], [], []
    monkeypatch.setattr(image_files, "stamps_of", slowed(image_files.stamps_of, stamping))
    monkeypatch.setattr(image_files, "read_files", slowed(image_files.read_files, reading))
    crop = transforms.Compose([transforms.RandomResizedCrop(8), transforms.ToTensor()])
    dataset = photo_folder(tmp_path, crop, 64)
    loader = DataLoader(dataset, 32, num_workers=0, cache=False)
    assert_same(epoch(loader), epoch(DataLoader(dataset, 32, compile=False)))
    assert max(stamping) > 2 and max(reading) > 2
