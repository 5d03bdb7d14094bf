"""The CVAT for images reader."""

import pytest
from dataset_factories import (
    BOXES,
    SIX_PER_CLASS,
    CroppedDataset,
    FrameSpec,
    make_frames,
    write_cvat,
    write_file,
    write_site_images,
)

from lifelane import LifelaneError

SHAPE_TEMPLATES = {
    "polygon": '<polygon label="{label}" points="{x},{cy};{cx},{y};{r},{cy};{cx},{b}"/>',
    "polyline": '<polyline label="{label}" points="{x},{y};{r},{b}"/>',
    "mask": '<mask label="{label}" rle="0, 9" left="{x}" top="{y}" width="{w}" height="{h}"/>',
    "ellipse": '<ellipse label="{label}" cx="{cx}" cy="{cy}" rx="{ry}" ry="{rx}" rotation="90"/>',
    "skeleton": (
        '<skeleton label="{label}"><points label="a" points="{x},{y}"/>'
        '<points label="b" points="{r},{b}"/>'
        '<points label="c" outside="1" points="0,0"/></skeleton>'
    ),
    "group": (
        '<polygon label="{label}" group_id="1" points="{x},{y};{cx},{y};{cx},{cy}"/>'
        '<polygon label="{label}" group_id="1" points="{r},{b};{cx},{b};{cx},{cy}"/>'
    ),
}


@pytest.mark.parametrize("template", SHAPE_TEMPLATES.values(), ids=SHAPE_TEMPLATES)
def test_every_shape_gives_its_bounding_box(template):
    def make_shape(label, x, y, w, h):
        extents = {"r": x + w, "b": y + h, "cx": x + w / 2, "cy": y + h / 2}
        return template.format(label=label, x=x, y=y, w=w, h=h, rx=w / 2, ry=h / 2, **extents)

    write_cvat(make_frames(), "annotations.xml", "images", make_shape=make_shape)
    cropped = CroppedDataset("cvat")
    assert cropped.get_labeled_boxes() == set(BOXES) and cropped.class_counts == SIX_PER_CLASS


def test_rotated_box_gives_its_bounding_box_and_tags_become_attributes():
    shape = (
        '<tag label="dusk"/><box label="fern" xtl="25" ytl="20" xbr="55" ybr="30" rotation="90"/>'
    )
    frames = [FrameSpec(index, f"p{index}", BOXES[:1]) for index in range(6)]
    write_cvat(frames, "annotations.xml", "images", make_shape=lambda *_: shape)
    cropped = CroppedDataset("cvat")
    assert cropped.get_labeled_boxes() == {("fern", (35, 10, 10, 30))}
    assert {row["tag"] for row in cropped.all_rows} == {"dusk"}


def test_tags_without_shapes_label_whole_images():
    images = "".join(
        f'<image name="{name}"><tag label="{label}"/></image>'
        for name, label in write_site_images().items()
    )
    write_file("annotations.xml", f"<annotations><version>1.1</version>{images}</annotations>")
    cropped = CroppedDataset("cvat")
    assert cropped.class_counts == SIX_PER_CLASS and cropped.has_expected_colors()


def test_project_subsets_may_repeat_image_names():
    images = ""
    for seed, subset in enumerate(["Train", "extra", "Validation"]):
        frames = [FrameSpec(10 * seed + index, f"p{index}") for index in range(3)]
        images += write_cvat(frames, "annotations.xml", f"images/{subset}", subset)
    write_file("annotations.xml", f"<annotations><version>1.1</version>{images}</annotations>")
    cropped = CroppedDataset("cvat")
    assert cropped.split_sizes == [12, 6, 0]
    assert cropped.get_frame_names("val") == {f"Validation/p{index}.png" for index in range(3)}


def test_single_subset_is_training_data():
    write_cvat(make_frames(), "annotations.xml", "images", subset="Test")
    cropped = CroppedDataset("cvat")
    assert cropped.class_counts == SIX_PER_CLASS and not cropped.rows["test"]


def test_video_format_is_rejected_with_remedy():
    write_site_images()
    write_file(
        "annotations.xml", '<annotations><version>1.1</version><track id="0"/></annotations>'
    )
    with pytest.raises(LifelaneError, match="Export the task as CVAT for images"):
        CroppedDataset("cvat")
