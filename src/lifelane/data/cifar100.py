"""Download of CIFAR-100 as class directories."""

from pathlib import Path
from tempfile import TemporaryDirectory

from lifelane.common.errors import LifelaneError, format_error
from lifelane.common.files import atomic_directory


def download_cifar100(output_directory: Path) -> None:
    """Download CIFAR-100, and write it as `<split>/<class>/<index>.png`."""
    from torchvision.datasets import CIFAR100

    with atomic_directory(output_directory) as root, TemporaryDirectory() as download_directory:
        for split in ("train", "test"):
            try:
                dataset = CIFAR100(download_directory, train=split == "train", download=True)
            except (OSError, RuntimeError) as error:
                raise LifelaneError(
                    f"cannot download CIFAR-100 ({format_error(error)}). "
                    "Pass a directory with train/<class>/ and test/<class>/ as --data."
                ) from None
            for index, (image, label) in enumerate(dataset):
                path = root / split / dataset.classes[label] / f"{index:05d}.png"
                path.parent.mkdir(parents=True, exist_ok=True)
                image.save(path)
