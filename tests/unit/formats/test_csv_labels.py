"""The CSV reader."""

import pytest
from dataset_factories import (
    BOXES,
    DATASET_ROOT,
    HEIGHT,
    SIX_PER_CLASS,
    WIDTH,
    CroppedDataset,
    compute_yolo_coordinates,
    make_frames,
    make_noise_image,
    save_image,
    write_csv,
    write_file,
    write_site_images,
)

from lifelane import LifelaneError
from lifelane.formats.registry import detect_layout


def write_image_labels(header="file,label", row_template="{name},{label}"):
    rows = [
        row_template.format(
            name=name,
            base_name=name.partition("/")[2],
            stem=name.partition("/")[2].removesuffix(".png"),
            label=label,
            is_fern=int(label == "fern"),
            is_moss=int(label == "moss"),
        )
        for name, label in write_site_images().items()
    ]
    return write_file("labels.csv", "\n".join([header, *rows]))


@pytest.mark.parametrize(
    ("header", "row_template"),
    [
        ("file,label", "{name},{label}"),
        ("", "{name},{label}"),
        ("Species;File Name;Remark", "{label};{base_name};a, b"),
        ("sep=;\nBild;Art", "C:\\Fotos\\{name};{label}"),
        ("Survey of May,\n,\nimage,class", '"{name}" , "{label}",,\n'),
        ("id\tbreed", "{stem}\t{label}"),
        (",filename,class_id,class_name", "7,{name},{is_moss},{label}"),
        ("filename, Unlabeled, fern, moss", "{name}, 0, {is_fern}, {is_moss}"),
    ],
)
def test_image_labels_are_read_from_any_column_layout(header, row_template):
    write_image_labels(header, row_template)
    cropped = CroppedDataset("csv")
    assert cropped.class_counts == SIX_PER_CLASS and cropped.has_expected_colors()
    assert {row["folder"] for row in cropped.all_rows} == {"site0", "site1", "site2"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\r\n", "\r"])
def test_encodings_and_line_ends_give_same_labels(encoding, line_end):
    path = write_image_labels()
    path.write_bytes(path.read_text().replace("\n", line_end).encode(encoding))
    assert CroppedDataset("csv").class_counts == SIX_PER_CLASS


@pytest.mark.parametrize(
    ("header", "row_template"),
    [
        ("", "{name},{x},{y},{r},{b},{label}"),
        ("image,x,y,width,height,label", "{name},{x},{y},{w},{h},{label}"),
        ("image;cx;cy;w;h;label", "{name};{cx},0;{cy},0;{w},0;{h},0;{label}"),
        ("filename,width,height,class,xmin,ymin,xmax,ymax", "{name},80,50,{label},{x},{y},{r},{b}"),
        (
            "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name,width,height",
            "{label},{x},{y},{w},{h},{name},80,50",
        ),
    ],
)
def test_box_columns_determine_the_convention(header, row_template):
    write_csv(make_frames(), "labels.csv", "images", header, row_template)
    cropped = CroppedDataset("csv")
    assert cropped.get_labeled_boxes() == set(BOXES) and cropped.class_counts == SIX_PER_CLASS


def test_apostrophe_that_escapes_a_formula_is_not_part_of_the_label():
    write_csv(make_frames(), "a.csv", "images", row_template="{name},'+{label},{x},{y},{r},{b}")
    assert set(CroppedDataset("csv").class_counts) == {f"+{name}" for name in SIX_PER_CLASS}


def test_normalized_boxes_are_scaled_to_the_frame():
    lines = ["ImageID,LabelName,XMin,XMax,YMin,YMax"]
    for frame in make_frames():
        frame.save("images")
        for label, box in frame.boxes:
            values = "{x},{r},{y},{b}".format(**compute_yolo_coordinates(box, WIDTH, HEIGHT))
            lines.append(f"{frame.stem},{label},{values}")
    write_file("boxes.csv", "\n".join(lines))
    assert CroppedDataset("csv").get_labeled_boxes() == set(BOXES)


def test_split_column_selects_among_images_with_equal_names():
    lines = ["file,label,split,weather"]
    for index in range(8):
        split, label = ["train", "valid"][index // 4], ["NA", "007"][index % 2]
        save_image(make_noise_image(index), f"{split}/{index % 4}.png")
        lines.append(f"{index % 4}.png,{label},{split},rain")
    write_file("all.csv", "\n".join(lines))
    cropped = CroppedDataset("csv")
    assert cropped.get_frame_names("val") == {f"valid/{index}.png" for index in range(4)}
    assert cropped.class_counts == {"NA": 4, "007": 4}
    assert {row["weather"] for row in cropped.all_rows} == {"rain"}


def test_each_split_may_have_its_own_file():
    for split, indices in {"train": range(4), "valid": [4, 5], "test": [6]}.items():
        write_csv(make_frames(indices), f"{split}/_annotations.csv", split)
    write_file("sample_submission.csv", "file,label\np6.png,fern")
    assert CroppedDataset("csv").split_sizes == [8, 4, 2]


def test_rows_without_label_are_counted():
    path = write_image_labels()
    path.write_text(path.read_text() + "\nsite0/later.png,")
    assert CroppedDataset("csv").dropped == {"image without a label": 1}


def test_passing_the_file_resolves_ambiguity():
    write_file("draft.csv", write_image_labels().read_text())
    with pytest.raises(LifelaneError, match="ambiguous: .*draft.csv and .*labels.csv"):
        detect_layout("csv", DATASET_ROOT)
    assert detect_layout("csv", DATASET_ROOT / "draft.csv")["annotations"]["train"] == "draft.csv"


@pytest.mark.parametrize(
    ("header", "row_template", "message"),
    [
        ("file,site,plant", "{name},a,{label}", "no label column among file, site, plant"),
        ("file,caption", "{name},{stem}", "no label column among file, caption"),
        ("file;label;x;y;w;h", "{name};{label};1.234;2,5;3;4", "line 2: x is '1.234'"),
        ("", "{name},a,{label}", "has no header"),
        ("file,label", "{name},{label}, tall", "line 2 has 3 cells for 2 columns"),
        ("file,label,bbox", "{name},{label},1 2 3 4", "'bbox' is not one of four box columns"),
        ("file,label,x,y,w,h", '{name},{label},"1,234",2,3,4', "line 2: x is '1,234'"),
        ("file,label,x,y,w,h", "{name},{label},1,2,3,", "line 2: h is ''"),
        ("file,label,set", "{name},{label},train\n{name},{label},x", "line 3: the split is 'x'"),
        ("file,label", "{name},{label}\n,moss", "line 3: the image name is empty"),
        ("file,label", "{name},['{label}']", "is a list or JSON"),
        ("file,fern,moss", "{name},1,1", "label of an image with several labels: 24"),
    ],
)
def test_invalid_table_is_rejected(header, row_template, message):
    write_image_labels(header, row_template)
    with pytest.raises(LifelaneError, match=message):
        CroppedDataset("csv")


def test_unclosed_quote_does_not_swallow_the_remaining_rows():
    path = write_image_labels("file,label,remark")
    path.write_text(path.read_text().replace("p4.png,fern", 'p4.png,fern,"blurred'))
    with pytest.raises(LifelaneError, match="line 6: a quote is never closed"):
        CroppedDataset("csv")


def test_name_that_matches_two_images_is_rejected():
    write_image_labels(row_template="{base_name},{label}")
    save_image(make_noise_image(99), "site1/p0.png")
    with pytest.raises(LifelaneError, match="p0.png could be .*site0/p0.png or .*site1/p0.png"):
        CroppedDataset("csv")


def test_missing_image_does_not_resolve_to_another_directory():
    write_image_labels()
    (DATASET_ROOT / "site0/p0.png").rename(DATASET_ROOT / "site1/p0.png")
    with pytest.raises(LifelaneError, match="site0/p0.png is annotated but does not exist"):
        CroppedDataset("csv")


def test_legacy_encoding_is_named_as_the_cause():
    path = write_csv(make_frames(), "labels.csv", "images")
    path.write_bytes(path.read_text().replace(BOXES[0][0], "Fußgänger").encode("cp1252"))
    with pytest.raises(LifelaneError, match="UTF-8"):
        CroppedDataset("coco")
