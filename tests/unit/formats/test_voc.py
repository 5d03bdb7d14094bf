"""The Pascal VOC reader."""

import pytest
from dataset_factories import SIX_PER_CLASS, CroppedDataset, make_frames, write_file, write_voc

from lifelane import LifelaneError


def test_dropped_frames_and_objects_are_counted():
    write_voc(make_frames(), "Annotations", "JPEGImages", extra_xml="<occluded>0</occluded>")
    write_voc(make_frames([6]), "Annotations", "JPEGImages", extra_xml="<occluded>1</occluded>")
    write_voc(make_frames([7]), "Annotations", "JPEGImages")
    write_file("Annotations/p8.xml", "<annotation><object><name>fern</name></object></annotation>")
    lines = [f"P{index} \r\n" for index in (0, 1, 2, 3, 4, 5, 6, 8, 9)]
    write_file("ImageSets/Main/trainval.txt", "".join(lines))
    cropped = CroppedDataset("voc", drop_occluded=True)
    assert cropped.class_counts == SIX_PER_CLASS
    assert cropped.dropped == {
        "annotation without a box": 1,
        "frame in no list of ImageSets": 1,
        "frame without a label file": 1,
        "occluded box": 2,
    }


def test_voc_files_are_detected_among_many_unrelated_xml_files():
    for index in range(2000):
        write_file(f"Annotations/{index}.xml", "<settings/>")
    write_voc(make_frames(), "Annotations", "JPEGImages")
    cropped = CroppedDataset("voc")
    assert cropped.class_counts == SIX_PER_CLASS
    assert cropped.dropped == {"XML file that is not Pascal VOC": 2000}


def test_invalid_xml_is_skipped_unless_it_matches_an_image():
    write_voc(make_frames(), ".", ".")
    write_file("Info.xml", '<!DOCTYPE plist PUBLIC "x" "y"><plist/>')
    write_file("empty.xml", "")
    assert CroppedDataset("voc").dropped == {"XML file that is not Pascal VOC": 2}
    write_file("p3.xml", "")
    with pytest.raises(LifelaneError, match="p3.xml .*not valid XML"):
        CroppedDataset("voc")


def test_non_numeric_coordinate_is_rejected():
    write_voc(make_frames(), ".", ".", extra_xml="<bndbox><xmin>1px</xmin></bndbox>")
    with pytest.raises(LifelaneError, match="p0.xml: <xmin> is '1px'"):
        CroppedDataset("voc")
