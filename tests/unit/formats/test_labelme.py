"""The labelme reader."""

import base64

import pytest
from dataset_factories import (
    BOXES,
    DATASET_ROOT,
    SIX_PER_CLASS,
    CroppedDataset,
    FrameSpec,
    make_frames,
    write_file,
    write_labelme,
    write_site_images,
)
from support import load_json

from lifelane import LifelaneError


def make_polygon(x, y, w, h):
    return [{"points": [[x, y + h], [x + 1, y], [x + w, y + 1]]}]


def make_mask(x, y, w, h):
    return [{"shape_type": "mask", "points": [[x, y], [x + w - 1, y + h - 1]]}]


def make_grouped_parts(x, y, w, h):
    parts = [[[x, y], [x + 2, y], [x, y + 2]], [[x + w, y + h], [x + 4, y + h], [x + w, y + 4]]]
    shapes = [{"shape_type": "polygon", "points": points, "group_id": 0} for points in parts]
    keypoint = {"label": "tip", "shape_type": "point", "points": [[1, 1]], "group_id": 0}
    return [*shapes, keypoint, {"label": "__ignore__", "points": parts[0]}]


@pytest.mark.parametrize("make_shapes", [make_polygon, make_mask, make_grouped_parts])
def test_every_shape_gives_its_bounding_box(make_shapes):
    write_labelme(make_frames(), ".", ".", make_shapes)
    cropped = CroppedDataset("labelme")
    assert cropped.get_labeled_boxes() == set(BOXES) and cropped.class_counts == SIX_PER_CLASS


def test_circle_is_given_by_center_and_rim_point():
    circle = {"shape_type": "circle", "points": [[30, 20], [33, 24]]}
    write_labelme(make_frames(), ".", ".", lambda *_: [circle])
    assert {box for _, box in CroppedDataset("labelme").get_labeled_boxes()} == {(25, 15, 10, 10)}


def test_file_name_has_priority_over_stale_image_path():
    write_labelme(make_frames(range(4)), "train/json", "train/images", imagePath="..\\old\\p0.png")
    write_labelme(make_frames([4, 5]), "val/json", "val/images", imagePath="p0.png")
    write_file("train/json/settings.json", {"zoom": 2})
    cropped = CroppedDataset("labelme")
    assert cropped.split_sizes == [8, 4, 0] and not cropped.dropped.keys() - {
        "JSON file that is not labelme's"
    }
    assert cropped.get_frame_names("val") == {"p4.png", "p5.png"}


@pytest.mark.parametrize("subdirectories", [("json", "images"), (".", ".")])
def test_image_names_may_repeat_in_each_site(subdirectories):
    for number, site in enumerate(["north", "south"]):
        frames = [FrameSpec(3 * number + index, f"p{index}") for index in range(3)]
        write_labelme(frames, *(f"{site}/{name}" for name in subdirectories))
    assert len({row["frame"] for row in CroppedDataset("labelme").all_rows}) == 6


def test_missing_image_is_not_replaced_by_that_of_another_site():
    write_labelme(make_frames(), "north", "north")
    write_labelme(make_frames([6]), "south", "south")
    (DATASET_ROOT / "north/p0.png").rename(DATASET_ROOT / "south/p0.png")
    with pytest.raises(LifelaneError, match="north/p0.png is annotated but does not exist"):
        CroppedDataset("labelme")


def test_image_path_may_name_the_json_file_itself():
    write_labelme(make_frames(), ".", ".", imagePath="p0.json")
    assert CroppedDataset("labelme").class_counts == SIX_PER_CLASS


def test_embedded_image_replaces_missing_file():
    write_labelme(make_frames(), ".", ".")
    for path in DATASET_ROOT.glob("*.png"):
        document = load_json(path.with_suffix(".json"))
        document["imageData"] = base64.b64encode(path.read_bytes()).decode()
        write_file(f"site/{path.stem}.json", document)
        path.unlink()
        path.with_suffix(".json").unlink()
    write_file("other/notes.json", {"shapes": [], "imageData": document["imageData"]})
    cropped = CroppedDataset("labelme")
    assert {row["folder"] for row in cropped.all_rows} == {"site"}
    assert cropped.class_counts == SIX_PER_CLASS and cropped.has_expected_colors()


def test_flags_without_shapes_label_whole_images():
    for name, label in write_site_images().items():
        flags = {"__ignore__": False, "fern": label == "fern", "moss": label == "moss"}
        write_file(name.replace(".png", ".json"), {"flags": flags, "shapes": []})
    cropped = CroppedDataset("labelme")
    assert cropped.class_counts == SIX_PER_CLASS and cropped.has_expected_colors()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, "copy.json and .*p1.json both annotate"),
        ({"shapes": [{"label": "fern", "points": [[1]]}]}, r"copy.json is not .*shapes.0.points"),
        ({"imagePath": "lost.png"}, "lost.png is annotated but does not exist"),
    ],
)
def test_invalid_file_is_rejected(changes, message):
    write_labelme(make_frames(), ".", ".")
    write_file("copy.json", load_json(DATASET_ROOT / "p1.json") | changes)
    with pytest.raises(LifelaneError, match=message):
        CroppedDataset("labelme")
