"""Path resolution within a dataset's root."""

import os
import random
from pathlib import Path

import pytest
from dataset_factories import (
    DATASET_ROOT,
    SIX_PER_CLASS,
    CocoDataset,
    CroppedDataset,
    make_gray_image,
    make_noise_image,
    write_class_directories,
    write_file,
)

from lifelane import LifelaneError
from lifelane.formats.directory import DatasetDirectory


def test_reference_from_any_machine_resolves_to_its_file():
    rng = random.Random(0)
    names = ["x.png", "a/x.png", "b/x.png", "a/b/x.png", "Día 1/y.png"]
    for name in names:
        write_file(name, "")
    prefixes = ["", "./", "../../", "/home/me/", "C:/My Data/", "//host/share/", "data/"]
    prefixes += [f"{DATASET_ROOT.absolute()}/", "https://example.invalid/v1/"]
    directory = DatasetDirectory(DATASET_ROOT)
    for _ in range(500):
        name = rng.choice(names)
        reference = rng.choice(prefixes) + rng.choice([name, name.upper()])
        if "://" not in reference:
            reference = reference.replace("/", rng.choice("/\\"))
        path = directory.resolve_reference(f"{reference} ", DATASET_ROOT)
        assert path == DATASET_ROOT / name, reference


def test_resolved_paths_stay_inside_root():
    rng = random.Random(1)
    Path("secret").write_text("")
    write_file("a/b/x", "")
    directory = DatasetDirectory(DATASET_ROOT)
    parts = ["..", "..", ".", "", "a", "b", "set", "secret", os.getcwd()]
    for _ in range(2000):
        reference = rng.choice("/\\").join(rng.choices(parts, k=rng.randint(1, 6)))
        for path in (
            directory.resolve_reference(reference, DATASET_ROOT / "a", DATASET_ROOT),
            directory.resolve_parameter(reference),
        ):
            assert path.resolve().is_relative_to(DATASET_ROOT.resolve()), reference


def test_missing_file_does_not_resolve_to_same_name_in_other_directory():
    write_file("x.png", "")
    write_file("a/y.png", "")
    directory = DatasetDirectory(DATASET_ROOT)
    assert not directory.resolve_reference("/old/a/x.png", DATASET_ROOT).exists()
    with pytest.raises(LifelaneError, match="one/x.png and two/x.png"):
        directory.resolve_references(["one/x.png", "two/x.png"], Path("list.txt"), DATASET_ROOT)


def test_symlink_to_file_outside_root_is_rejected():
    write_class_directories()
    make_noise_image(0).save("secret.png")
    (DATASET_ROOT / "fern/link.png").symlink_to(Path("secret.png").absolute())
    with pytest.raises(LifelaneError, match="link.png points outside the dataset directory"):
        CroppedDataset("folders")


def test_symlink_cycles_do_not_duplicate_images():
    write_class_directories()
    (DATASET_ROOT / "fern/up").symlink_to("..")
    (DATASET_ROOT / "fern/loop").symlink_to("loop")
    assert CroppedDataset("folders").class_counts == SIX_PER_CLASS


@pytest.mark.parametrize(
    "reference",
    ["../../secret.png", "..\\..\\secret.png", "{cwd}/secret.png", "C:\\a.png", "link/secret.png"],
)
def test_coco_file_name_outside_root_is_rejected(reference):
    dataset = CocoDataset()
    make_gray_image(0).save("secret.png")
    (dataset.root / "train/link").symlink_to(Path.cwd())
    dataset.train["images"][0]["file_name"] = reference.format(cwd=Path.cwd())
    with pytest.raises(LifelaneError, match="(only inside|points outside) the dataset directory"):
        dataset.make_shards()
