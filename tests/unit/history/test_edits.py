"""Corrections and erasure."""

import pytest
from dataset_factories import make_photo, save_image
from history_support import (
    CROP_RULES,
    SHARDS,
    Photo,
    Project,
    make_photos,
    write_export,
)
from support import read_directory_files

from lifelane import LifelaneError
from lifelane.data.corrections import CORRECTIONS_FILE, CORRECTIONS_HEADER
from lifelane.history.erasure import prepare_erasure
from lifelane.history.manifest import HISTORY_DIRECTORY

PHOTOS = make_photos(range(4)) + [Photo("=sum", 4, split="val")]


def collect_corrected(rows):
    return {(row["frame"], row["box"][0], row["label"]) for row in rows if "source_label" in row}


@pytest.mark.parametrize(
    ("delimiter", "encoding"), [(",", "utf-8"), (";", "utf-8-sig"), ("\t", "utf-16")]
)
def test_corrections_are_read_as_spreadsheets_save_them_and_precede_rename(delimiter, encoding):
    write_export(PHOTOS)
    sample_id = next(row["id"] for row in Project().crop() if row["frame"] == "p1.png")
    lines = ["Label,note,Frame,x,y,width,height,ID", f"tram,,,,,,,{sample_id.upper()}", ",,,,,,,"]
    lines += ["BUS,unsure,'=SUM.png,52.2,32,28,24,1E+15"]
    CORRECTIONS_FILE.write_bytes("\r\n".join(lines).replace(",", delimiter).encode(encoding))
    rows = Project(rename={"tram": "train"}).crop()
    assert collect_corrected(rows) == {("p1.png", 8, "train"), ("=sum.png", 52, "bus")}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (",p9.png,,,,,,car", "line 2: no sample matches 'p9.png'"),
        (",p1.png,,,,,,car", "line 2: 'p1.png' matches 2 samples"),
        (",p1.png,8,8,24,20,2,car", "line 2: no sample matches"),
        (",p1.png,8,8,,,,car", "line 2: width is ''"),
        (",p1.png,8,8,24,20,,", "line 2: the label is empty"),
        (",p1.png,8,8,24,20,,car\n\n,P1,8,8,24,20,1,van", "line 4: .*conflicts.*line 2"),
    ],
)
def test_invalid_correction_is_reported_with_its_line(rows, message):
    write_export(PHOTOS)
    CORRECTIONS_FILE.write_text(CORRECTIONS_HEADER + rows)
    with pytest.raises(LifelaneError, match=f"corrections.csv, {message}"):
        Project().crop()


def test_correction_to_an_excluded_class_stays_valid_in_the_history():
    CORRECTIONS_FILE.write_text(CORRECTIONS_HEADER + ",p1.png,8,8,24,20,,ignore")
    project = Project(classes=["bus", "car"])
    assert len(project.start(PHOTOS)) == len(project.crop()) == 9


@pytest.mark.parametrize("rule", CROP_RULES)
def test_erasure_removes_all_versions_and_rows_and_later_exports_do_not_restore_them(rule):
    project = Project(crop=rule)
    project.start(PHOTOS)
    project.update([PHOTOS[1]._replace(scale=1.25), *make_photos([10, 11])])
    retained_rows = CORRECTIONS_HEADER + ",p2.png,8,8,24,20,,bus\r\n"
    CORRECTIONS_FILE.write_text(retained_rows + ",p1.png,8,8,24,20,,car\n")
    interrupted = prepare_erasure(project.history, ["P1.PNG"])
    assert len(project.crop()) == 14
    images = [sample.read_image_bytes() for sample in interrupted.samples]
    assert len(images) == 4

    project.erase("P1.PNG")
    assert not project.erase("P1.PNG").samples
    assert CORRECTIONS_FILE.read_bytes() == retained_rows.encode()
    assert len(project.crop()) == 12
    files = read_directory_files(HISTORY_DIRECTORY) | read_directory_files(SHARDS)
    assert not any(text in content for content in files.values() for text in [b"p1.png", *images])
    assert not project.update(PHOTOS).has_changes
    for scale in (0.5, 3):
        assert project.update([PHOTOS[1]._replace(scale=scale)], suffix="jpg").added_frames == 0
    assert project.update([Photo("p1", 50)]).added_frames == 1


def test_erasure_requires_an_unambiguous_name():
    project = Project()
    project.start(PHOTOS)
    project.update([Photo("p1", 20), Photo("p2", 21)])
    with pytest.raises(LifelaneError, match=r"ambiguous.*p1.png \(increment 2\)"):
        project.erase("p1.png")
    with pytest.raises(LifelaneError, match="no frame or sample 'p7.png'"):
        project.erase("p7.png")
    project.erase("/data/set/train/images/p1.png", increment="january")
    sample_id = next(row["id"] for row in project.crop() if row["frame"] == "p3.png")
    assert project.erase(sample_id).frame_names == ["train/images/p3.png"]
    assert not project.erase(sample_id).samples
    frames = {(row["frame"], row["increment"]) for row in project.crop()}
    assert frames == {("p0.png", 1), ("p2.png", 1), ("=sum.png", 1), ("p1.png", 2), ("p2.png", 2)}


@pytest.mark.parametrize("rule", CROP_RULES)
def test_erased_whole_image_is_recognized_at_another_size_but_not_by_its_name_alone(rule):
    project = Project(crop=rule)
    for index in range(4):
        save_image(make_photo(index), f"{'ab'[index % 2]}/{index}.png")
    project.crop()
    project.create_history()
    project.erase("1.png")
    save_image(make_photo(1).resize((240, 160)), "b/1.jpg")
    assert project.update().added_frames == 0
    save_image(make_photo(9), "b/1.jpg")
    assert project.update().added_frames == 1
