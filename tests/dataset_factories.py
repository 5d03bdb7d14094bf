"""Factories for tiny datasets in each supported format, and a helper that crops them."""

import io
import json
import shutil
import tarfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from support import load_json, make_shards

from lifelane.data.crop import crop
from lifelane.formats.registry import detect_layout
from lifelane.shards.format import SPLITS, Split
from lifelane.shards.params import DataParams, ScenarioParams

DATASET_ROOT = Path("set")  # the factories take paths relative to this
WIDTH, HEIGHT = 80, 50
CLASSES = ["fern", "moss"]
CLASS_COLORS = {"fern": (0, 200, 0), "moss": (200, 0, 200)}
BOXES = [("fern", (6, 8, 16, 14)), ("moss", (50, 24, 20, 18))]
SPLIT_INDICES = {"train": range(5), "val": range(5, 7), "test": range(7, 8)}
SIX_PER_CLASS = {"fern": 6, "moss": 6}  # the class counts with the factories' defaults
CLASS_LIST = "\n".join(CLASSES) + "\n"
TWO_CHUNKS = {"kind": "chunks", "chunks": 2}


class FrameSpec(NamedTuple):
    """A noise image, seeded by `index`, with each box filled in the color of its class."""

    index: int
    stem: str
    boxes: list = BOXES

    @property
    def name(self):
        return f"{self.stem}.png"

    def save(self, directory):
        image = make_noise_image(self.index, (WIDTH, HEIGHT))
        for label, (x, y, width, height) in self.boxes:
            image.paste(CLASS_COLORS[label], (x, y, x + width, y + height))
        save_image(image, f"{directory}/{self.name}")


def make_frames(indices=range(6), stem="p{}"):
    return [FrameSpec(index, stem.format(index)) for index in indices]


def make_noise_image(seed, size=(16, 16)):
    shape = (size[1], size[0], 3)
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8))


def make_photo(seed, size=(96, 64)):
    """Return a smooth random image, which survives resizing and JPEG compression like a photo."""
    return make_noise_image(seed, (12, 8)).resize(size, Image.Resampling.BICUBIC)


def add_noise(image, seed, amplitude=8):
    """Return `image` as another exposure of the same scene."""
    noise = np.random.default_rng(seed).integers(-amplitude, amplitude + 1, np.shape(image))
    return Image.fromarray((np.asarray(image) + noise).clip(0, 255).astype(np.uint8))


def write_file(name, content):
    """Write bytes, text or a JSON value to `DATASET_ROOT / name`, and return the path."""
    path = DATASET_ROOT / name
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, dict | list):
        content = json.dumps(content)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def save_image(image, name, **options):
    path = write_file(name, b"")
    image.save(path, **options)
    return path


def encode_png(image):
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return buffer.getvalue()


def write_coco(frames, annotation_file, image_directory, name_template="{}", name_key="file_name"):
    """Write and return a COCO document. `name_template` formats the value of `name_key`."""
    for frame in frames:
        frame.save(image_directory)
    document = {
        "images": [
            {"id": frame.index, name_key: name_template.format(frame.name)} for frame in frames
        ],
        "categories": [{"id": index, "name": name} for index, name in enumerate(CLASSES)],
        "annotations": [
            {"image_id": frame.index, "category_id": CLASSES.index(label), "bbox": box}
            for frame in frames
            for label, box in frame.boxes
        ],
    }
    write_file(annotation_file, document)
    return document


def compute_yolo_coordinates(box, width, height):
    """Return the normalized left x, top y, right r, bottom b, center cx, cy and size w, h."""
    x, y, w, h = np.divide(box, (width, height, width, height)).tolist()
    corners = {"x": x, "y": y, "r": x + w, "b": y + h}
    return corners | {"cx": x + w / 2, "cy": y + h / 2, "w": w, "h": h}


def write_yolo(frames, image_directory, label_directory, row_template="{n} {cx} {cy} {w} {h}"):
    """Write images and label files. In `row_template`, `n` is the class index."""
    for frame in frames:
        frame.save(image_directory)
        rows = [
            row_template.format(
                n=CLASSES.index(label), **compute_yolo_coordinates(box, WIDTH, HEIGHT)
            )
            for label, box in frame.boxes
        ]
        write_file(f"{label_directory}/{frame.stem}.txt", "\n".join(rows))


def write_yolo_description(file_name="data.yaml", **keys):
    lines = [f"{key}: {value}" for key, value in ({"names": CLASSES} | keys).items() if value]
    write_file(file_name, "\n".join(lines))


def write_voc(frames, annotation_directory, image_directory, name_template="{}", extra_xml=""):
    """Write images and VOC files. `extra_xml` is inserted into each <object>."""
    for frame in frames:
        frame.save(image_directory)
        objects = "".join(
            f"<object><name>{label}</name>{extra_xml}<bndbox><xmin>{x}</xmin><xmax>{x + w}</xmax>"
            f"<ymin>{y}</ymin><ymax>{y + h}</ymax></bndbox></object>"
            for label, (x, y, w, h) in frame.boxes
        )
        filename = f"<filename>{name_template.format(frame.name)}</filename>"
        document = f"<annotation>{filename}{objects}</annotation>"
        write_file(f"{annotation_directory}/{frame.stem}.xml", document)


def write_cvat(frames, annotation_file, image_directory, subset="", make_shape=None):
    """Write images and a CVAT file. `make_shape(label, x, y, w, h)` returns a shape's XML."""

    def make_box(label, x, y, w, h):
        return (
            f'<box label="{label}" occluded="0" xtl="{x}" ytl="{y}" xbr="{x + w}" ybr="{y + h}"/>'
        )

    images = ""
    for frame in frames:
        frame.save(image_directory)
        shapes = "".join((make_shape or make_box)(label, *box) for label, box in frame.boxes)
        size = f'width="{WIDTH}" height="{HEIGHT}"'
        images += f'<image name="{frame.name}" subset="{subset}" {size}>{shapes}</image>'
    labels = "".join(f"<label><name>{name}</name></label>" for name in CLASSES)
    meta = f"<version>1.1</version><meta><task><labels>{labels}</labels></task></meta>"
    write_file(annotation_file, f"<annotations>{meta}{images}</annotations>")
    return images


def write_labelme(frames, annotation_directory, image_directory, make_shapes=None, **fields):
    """Write images and labelme files. `make_shapes(x, y, w, h)` returns an object's shapes."""

    def make_rectangle(x, y, w, h):
        return [{"shape_type": "rectangle", "points": [[x + w, y + h], [x, y]]}]

    for frame in frames:
        frame.save(image_directory)
        shapes = [
            {"label": label, "group_id": None} | shape
            for label, box in frame.boxes
            for shape in (make_shapes or make_rectangle)(*box)
        ]
        document = {"version": "5.8.1", "flags": {}, "shapes": shapes, "imageData": None}
        document |= {"imagePath": Path(frame.name).name, "imageWidth": WIDTH, "imageHeight": HEIGHT}
        write_file(f"{annotation_directory}/{frame.stem}.json", document | fields)


def write_csv(
    frames,
    annotation_file,
    image_directory,
    header="file,label,xmin,ymin,xmax,ymax",
    row_template="{name},{label},{x},{y},{r},{b}",
):
    """Write images and a CSV file, with the fields of `compute_yolo_coordinates` in pixels."""
    lines = [header]
    for frame in frames:
        frame.save(image_directory)
        for label, box in frame.boxes:
            fields = {
                key: f"{value:g}" for key, value in compute_yolo_coordinates(box, 1, 1).items()
            }
            lines.append(
                row_template.format(name=frame.name, stem=frame.stem, label=label, **fields)
            )
    return write_file(annotation_file, "\n".join(lines) + "\n")


def write_site_images(count=12):
    """Write whole images to one directory per site, and return each image's path and class."""
    labels = {f"site{index % 3}/p{index}.png": CLASSES[index % 2] for index in range(count)}
    for index, (name, label) in enumerate(labels.items()):
        image = make_noise_image(index)
        image.paste(CLASS_COLORS[label], (4, 4, 12, 12))
        save_image(image, name)
    return labels


def write_coco_image_labels(annotation_file):
    labels = write_site_images()
    document = {
        "images": [{"id": name, "file_name": name} for name in labels],
        "categories": [{"id": name, "name": name} for name in ["empty", *CLASSES]],
        "annotations": [{"image_id": name, "category_id": labels[name]} for name in labels],
    }
    write_file(annotation_file, document)


def write_class_directories(path_template="{}", indices=range(6), classes=CLASSES):
    """Write distinct images to `path_template`, formatted with each class name."""
    for label in classes:
        for index in indices:
            image = make_noise_image([index, *label.encode()])
            image.paste(CLASS_COLORS.get(label, (0, 0, 0)), (4, 4, 12, 12))
            save_image(image, f"{path_template.format(label)}/{index}.png")


def write_tar(name, members):
    with tarfile.open(write_file(name, b""), "w:gz" if name.endswith("gz") else "w") as archive:
        for member_name, content in members:
            content = content.encode() if isinstance(content, str) else content
            header = tarfile.TarInfo(member_name)
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))


def make_tar_members(
    indices=range(6),
    make_label=lambda class_index: ("cls", str(class_index)),
    key_template="{:03d}",
):
    """Return WebDataset members. `make_label` maps a class index to (suffix, content)."""
    members = []
    for index in indices:
        for class_index, name in enumerate(CLASSES):
            image = make_noise_image([index, class_index])
            image.paste(CLASS_COLORS[name], (4, 4, 12, 12))
            key = key_template.format(2 * index + class_index)
            suffix, content = make_label(class_index)
            members += [(f"{key}.png", encode_png(image)), (f"{key}.{suffix}", content)]
    return members


def read_rows(split):
    """Return the metadata of each sample of a `Split`, with its label and pixels."""
    return [
        sample.read_metadata()
        | {"label": split.classes[sample.label], "pixels": sample.read_pixels()}
        for experience in split.experiences
        for sample in split.list_samples(experience)
    ]


class CroppedDataset:
    """The output of the crop stage for `DATASET_ROOT`, with one row per sample.

    If `detect` is true, the layout is detected first, as `lifelane use` does.
    """

    def __init__(self, source, scenario=None, detect=True, **overrides):
        layout = {"source": source, "root": DATASET_ROOT}
        if detect:
            layout = detect_layout(source, DATASET_ROOT)
        self.params = DataParams(**layout | {"crop_size": 16} | overrides)
        scenario = ScenarioParams(**scenario or {"kind": "chunks", "chunks": 1})
        crop(self.params, scenario, Path("shards"), workers=1)
        self.manifest = load_json("shards/manifest.json")
        self.dropped = self.manifest["dropped"]
        self.rows = {name: read_rows(Split(Path("shards", name))) for name in SPLITS}
        self.all_rows = [row for rows in self.rows.values() for row in rows]
        self.split_sizes = [len(rows) for rows in self.rows.values()]
        self.class_counts = Counter(row["label"] for row in self.all_rows)

    def get_frame_names(self, split):
        return {row["frame"] for row in self.rows[split]}

    def get_labeled_boxes(self):
        return {(row["label"], tuple(row["box"])) for row in self.all_rows}

    def has_expected_colors(self):
        """Return whether the center of every crop has the color of its label."""
        return all(
            tuple(row["pixels"][8, 8]) == CLASS_COLORS[row["label"]] for row in self.all_rows
        )


def remove_dataset():
    shutil.rmtree(DATASET_ROOT)


def make_gray_image(seed):
    """Return 64x48 grayscale noise, which every color mode represents exactly."""
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(48, 64), dtype=np.uint8))


class CocoDataset:
    """A COCO dataset with frame attributes, whose documents a test can edit before cropping."""

    CLASSES = ["bus", "car", "vélo"]
    BOXES = [[0, 4, 20, 16], [30, 10, 14, 30], [44, 28, 20, 20]]

    def __init__(self, root=DATASET_ROOT):
        self.root = Path(root)
        self.encode_document = lambda document: json.dumps(document).encode()
        self.train = self._write_images("train", range(1, 13))
        self.documents = {"train": self.train, "val": self._write_images("val", range(13, 16))}
        self.first_image = self.root / "train" / self.train["images"][0]["file_name"]

    def _write_images(self, split, image_ids):
        """Write the images of `split`, and return its COCO document."""
        images, annotations = [], []
        for image_id in image_ids:
            name = f"jour é/{split} {image_id}.png"
            path = self.root / split / name
            path.parent.mkdir(parents=True, exist_ok=True)
            make_gray_image(image_id).convert("RGB").save(path)
            attributes = {
                "light": ["day", "night"][image_id % 2],
                "taken": f"2024-{12 - image_id % 3}-05 09:{image_id:02d}:00",
            }
            images.append(
                {"id": image_id, "file_name": name, "width": 64, "height": 48} | attributes
            )
            for index, box in enumerate(self.BOXES):
                ids = {"id": 3 * image_id + index, "image_id": image_id, "category_id": index + 1}
                annotations.append(ids | {"bbox": list(box), "area": 1, "iscrowd": 0})
        categories = [{"id": index, "name": name} for index, name in enumerate(self.CLASSES, 1)]
        return {"images": images, "annotations": annotations, "categories": categories}

    def update_entries(self, key, get_changes):
        """Update each entry of the list `key`, in all splits, with `get_changes(entry)`."""
        for document in self.documents.values():
            for entry in document[key]:
                entry.update(get_changes(entry))

    def make_shards(self, scenario=TWO_CHUNKS, **overrides):
        """Write the documents, run the crop stage, and return the shard directory."""
        for split, document in self.documents.items():
            (self.root / f"{split}.json").write_bytes(self.encode_document(document))
        data = {"source": "coco", "root": self.root} | overrides
        return make_shards(self.root.with_suffix(".shards"), data, scenario)


def read_shard_contents(shards):
    """Return the classes, and (experience, label, box, image bytes) per train and val sample."""
    splits = [Split(shards / name) for name in ("train", "val")]
    return splits[0].classes, [
        (experience, sample.label, sample.read_metadata()["box"], sample.read_image_bytes())
        for split in splits
        for experience in split.experiences
        for sample in split.list_samples(experience)
    ]


def read_experience_sizes(shards):
    experiences = load_json(shards / "manifest.json")["experiences"]
    return {experience["name"]: experience["size"] for experience in experiences}
