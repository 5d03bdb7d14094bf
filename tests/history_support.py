"""A project reduced to its data side, and exports of photos with boxes."""

import shutil
from pathlib import Path
from typing import NamedTuple

from dataset_factories import (
    DATASET_ROOT,
    compute_yolo_coordinates,
    make_photo,
    read_rows,
    save_image,
    write_file,
    write_yolo_description,
)

from lifelane.data.corrections import CORRECTIONS_FILE, remove_corrections
from lifelane.formats.registry import detect_export_layout
from lifelane.history.assembly import write_shards
from lifelane.history.creation import create_history
from lifelane.history.erasure import prepare_erasure
from lifelane.history.ingestion import add_export
from lifelane.history.manifest import HISTORY_DIRECTORY, has_history, read_history
from lifelane.shards.format import SPLITS, Split
from lifelane.shards.params import DataParams, ScenarioParams

SHARDS = Path("shards")
BOXES = ((8, 8, 24, 20), (52, 32, 28, 24))


class Photo(NamedTuple):
    """A frame whose two boxes have `labels`. A label of None omits the box."""

    stem: str
    seed: int
    labels: tuple = ("bus", "car")
    split: str = "train"
    scale: float = 1
    shift: int = 0
    suffix: str = ""  # overrides that of the export

    @property
    def size(self):
        return round(96 * self.scale), round(64 * self.scale)

    def list_boxes(self):
        return [
            (label, tuple(round(value * self.scale) + self.shift for value in box))
            for label, box in zip(self.labels, BOXES, strict=True)
            if label
        ]


def make_photos(seeds, **fields):
    return [Photo(f"p{seed}", seed, **fields) for seed in seeds]


def write_export(photos, source="coco", suffix="png", make_image=make_photo, resampling=None):
    """Replace the dataset by `photos`, in the format COCO or YOLO."""
    shutil.rmtree(DATASET_ROOT, ignore_errors=True)
    classes = sorted({label for photo in photos for label in photo.labels if label})
    splits = {photo.split for photo in photos}
    for split in splits:
        images, annotations = [], []
        for index, photo in enumerate(item for item in photos if item.split == split):
            image = make_image(photo.seed).resize(photo.size, resampling)
            file_name = f"{photo.stem}.{photo.suffix or suffix}"
            save_image(image, f"{split}/images/{file_name}")
            images.append({"id": index, "file_name": file_name})
            rows = []
            for label, box in photo.list_boxes():
                category = classes.index(label)
                annotations.append({"image_id": index, "category_id": category, "bbox": box})
                coordinates = compute_yolo_coordinates(box, *photo.size)
                rows.append("{} {cx} {cy} {w} {h}".format(category, **coordinates))
            if source == "yolo":
                write_file(f"{split}/labels/{photo.stem}.txt", "\n".join(rows))
        if source == "coco":
            categories = [{"id": index, "name": name} for index, name in enumerate(classes)]
            document = {"images": images, "annotations": annotations, "categories": categories}
            write_file(f"{split}.json", document)
    if source == "yolo":
        write_yolo_description(names=classes, **{split: f"{split}/images" for split in splits})


CROP_RULES = ("square", "context")


class Project:
    """Runs the crop stage and changes the history as the commands do, without DVC."""

    def __init__(self, **overrides):
        self.overrides = {"crop_size": 16} | overrides

    @property
    def history(self):
        return read_history(HISTORY_DIRECTORY)

    def _make_export_params(self):
        classes = self.history.classes if has_history(HISTORY_DIRECTORY) else []
        return DataParams(**detect_export_layout(DATASET_ROOT, "coco", classes) | self.overrides)

    def crop(self, **scenario):
        """Run the crop stage, and return the metadata of all samples with their splits."""
        data = DataParams(source="history", root=HISTORY_DIRECTORY, **self.overrides)
        if not has_history(HISTORY_DIRECTORY):
            data = self._make_export_params()
        write_shards(data, ScenarioParams(**{"kind": "increments"} | scenario), SHARDS, 1)
        return [
            row | {"split": split} for split in SPLITS for row in read_rows(Split(SHARDS / split))
        ]

    def create_history(self):
        data = DataParams(source="coco", **self.overrides)
        history, missing_count = create_history(HISTORY_DIRECTORY, SHARDS, "January", data)
        history.save()
        shutil.rmtree(DATASET_ROOT)
        return missing_count

    def start(self, photos):
        write_export(photos)
        rows = self.crop()
        self.create_history()
        return rows

    def update(self, photos=None, **options):
        if photos:
            write_export(photos, **options)
        history, summary = add_export(self.history, self._make_export_params(), "later", 1)
        history.save()
        return summary

    def erase(self, *queries, increment=""):
        erasure = prepare_erasure(self.history, list(queries), increment)
        remove_corrections(CORRECTIONS_FILE, erasure.corrections)
        erasure.history.save()
        for directory in erasure.history.list_obsolete_directories():
            shutil.rmtree(directory)
        return erasure


def get_stem(row):
    return row["frame"].rpartition(".")[0]


def collect_samples(rows):
    return sorted(
        (get_stem(row), tuple(row["box"]), row["label"], row["increment"]) for row in rows
    )


def collect_splits(rows):
    return {get_stem(row): (row["split"], row["group"]) for row in rows}


def list_expected_samples(photos, increment=1):
    return sorted(
        (photo.stem, box, label, increment) for photo in photos for label, box in photo.list_boxes()
    )
