"""Properties of the images that must be decided for a whole file or dataset."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from dataset_factories import (
    DATASET_ROOT,
    HEIGHT,
    SIX_PER_CLASS,
    WIDTH,
    CroppedDataset,
    make_frames,
    remove_dataset,
    save_image,
    write_class_directories,
    write_coco,
    write_file,
    write_voc,
)
from history_support import SHARDS, Project
from PIL import ExifTags, Image
from support import make_tiny_params, predict_inputs, train_and_evaluate

from lifelane import Learner, LifelaneError, Predictor
from lifelane.shards.format import Split


def test_declared_size_may_be_one_pixel_short():
    write_voc(make_frames(), ".", ".")
    size = f"<size><width>{WIDTH - 1}</width><height>{HEIGHT - 1}</height></size>"
    path = DATASET_ROOT / "p3.xml"
    path.write_text(path.read_text().replace("<annotation>", f"<annotation>{size}"))
    assert CroppedDataset("voc").class_counts == SIX_PER_CLASS


@pytest.mark.parametrize("ignores_orientation", [False, True])
def test_one_exif_convention_applies_to_the_whole_file(ignores_orientation):
    document = write_coco(make_frames(), "train.json", "train")
    for entry, orientation in zip(document["images"], [6, 6, 3, 3, 2, 1], strict=True):
        entry |= {"width": WIDTH, "height": HEIGHT}
        pixels = np.asarray(Image.open(DATASET_ROOT / "train" / entry["file_name"]))
        if not ignores_orientation:
            stored = {6: np.rot90(pixels), 3: np.rot90(pixels, 2), 2: np.fliplr(pixels), 1: pixels}
            pixels = stored[orientation]
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        save_image(Image.fromarray(pixels), f"train/{entry['file_name']}", exif=exif)
    write_file("train.json", document)
    assert CroppedDataset("coco").has_expected_colors()


def test_val_with_other_class_names_is_rejected_even_if_its_images_are_copies():
    write_class_directories("train/{}")
    shutil.copytree(DATASET_ROOT / "train/fern", DATASET_ROOT / "val/1")
    with pytest.raises(LifelaneError, match="train and val share no class"):
        CroppedDataset("folders")


def test_image_under_two_labels_is_counted_and_listed():
    write_class_directories()
    shutil.copy(DATASET_ROOT / "fern/2.png", DATASET_ROOT / "moss/copy.png")
    notes = "".join(CroppedDataset("folders").manifest["notes"])
    assert "different labels (1): fern/2.png is 'fern' but moss/copy.png is 'moss'" in notes
    notes = "".join(CroppedDataset("folders", rename={"moss": "fern"}).manifest["notes"])
    assert "different labels" not in notes


def make_deep_image(level, seed=0):
    """Return a 16-bit image whose values are `level` plus noise in the lowest four bits."""
    noise = np.random.default_rng([level, seed]).integers(16, size=(16 + seed, 16))
    return Image.fromarray((level + noise).astype(np.uint16))


def write_deep_images(levels, seeds=range(6)):
    for label, level in levels.items():
        for seed in seeds:
            save_image(make_deep_image(level, seed), f"{label}/{seed}.png")


def collect_levels(rows):
    return {(row["label"], int(level)) for row in rows for level in np.unique(row["pixels"])}


def test_one_bit_depth_applies_to_all_increments():
    write_deep_images({"dark": 896, "bright": 3600})
    project = Project()
    expected = {("dark", 896 // 16), ("bright", 3600 // 16)}
    assert collect_levels(project.crop()) == expected
    project.create_history()
    write_deep_images({"dark": 896}, range(6, 9))
    assert project.update().added_samples == 3
    assert collect_levels(project.crop()) == expected
    assert Split(SHARDS / "train").bit_depth == 12
    remove_dataset()
    write_deep_images({"bright": 9000})
    with pytest.raises(LifelaneError, match="reach 9015, but the earlier data has 12 bits"):
        project.update()


@pytest.mark.parametrize("method", ["slda", "adjusted_replay"])
def test_predictions_use_the_bit_depth_of_the_training_data(method):
    write_deep_images({"dark": 896, "bright": 3600})
    Project().crop()
    train_and_evaluate(make_tiny_params(method, data={"crop_size": 16}), SHARDS)
    scaled_image = Image.new("L", (16, 16), 896 // 16)
    learner_path = next(Path("results").rglob("learner.safetensors"))
    for model in (Predictor.load("results/snapshots"), Learner.load(learner_path)):
        deep, scaled = model.predict([make_deep_image(896), scaled_image]).probabilities
        assert deep == pytest.approx(scaled, abs=1e-5)
    records = predict_inputs(DATASET_ROOT / "dark")
    assert {record["class"] for record in records} == {"dark"}
