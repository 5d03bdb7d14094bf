"""Adding exports to a history, and assembling shards from it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from dataset_factories import DATASET_ROOT, add_noise, make_noise_image, make_photo, save_image
from history_support import (
    CROP_RULES,
    SHARDS,
    Photo,
    Project,
    collect_samples,
    collect_splits,
    list_expected_samples,
    make_photos,
    write_export,
)
from PIL import Image
from support import load_json, read_directory_files

from lifelane import LifelaneError
from lifelane.history.manifest import HISTORY_DIRECTORY
from lifelane.shards.format import Split

JANUARY = make_photos(range(6)) + make_photos(range(6, 8), split="val")


def compute_digest(number=1):
    return Split(SHARDS / "train").compute_experience_digest(number)


def test_history_reproduces_the_export_and_later_increments_leave_its_shards_alone():
    project = Project()
    project.start(JANUARY)
    digest, shard = compute_digest(), SHARDS / "train/00001-00000.tar"
    content = shard.read_bytes()
    assert collect_samples(project.crop()) == list_expected_samples(JANUARY)
    inode = shard.stat().st_ino
    project.update(make_photos(range(10, 14), labels=("ambulance", "car")))
    project.crop()
    assert Split(SHARDS / "train").experiences == [1, 2]
    assert (compute_digest(), shard.read_bytes(), shard.stat().st_ino) == (digest, content, inode)
    for number, directory in enumerate(project.history.list_directories(), 1):
        name = f"train/{number:05d}-00000.tar"
        assert (directory / name).read_bytes() == (SHARDS / name).read_bytes()
    assert {sample.increment for sample in Split(SHARDS / "val").list_samples()} == {1, 2}

    expected_files = read_directory_files(SHARDS)
    shard.write_bytes(bytes(len(content)))
    project.crop()
    assert read_directory_files(SHARDS) == expected_files


def test_experience_digest_depends_on_class_names_but_not_on_label_indices():
    project = Project()
    project.start(JANUARY)
    digest = compute_digest()
    Project(classes=["car", "bus"]).crop()
    assert compute_digest() == digest
    Project(rename={"bus": "coach"}).crop()
    assert compute_digest() != digest


@pytest.mark.parametrize("is_cumulative", [True, False])
def test_new_frames_are_added_and_corrected_labels_replace_old_ones(is_cumulative):
    project = Project()
    splits = collect_splits(project.start(JANUARY))
    corrected = [JANUARY[index]._replace(labels=("car", "car")) for index in (0, 7)]
    added = make_photos([10, 11])
    summary = project.update(corrected + added + JANUARY[1:7] * is_cumulative)
    assert (summary.added_samples, summary.replaced_frames, summary.changed_labels) == (4, 2, 2)
    assert summary.unchanged_frames == 6 * is_cumulative
    assert project.history.increments[1].sample_count == 8
    rows = project.crop()
    expected = list_expected_samples(corrected + JANUARY[1:7]) + list_expected_samples(added, 2)
    assert collect_samples(rows) == sorted(expected)
    assert collect_splits(rows).items() >= splits.items()


@pytest.mark.parametrize(
    ("changes", "options"),
    [
        ({"scale": 1.05}, {"suffix": "jpg"}),
        ({"scale": 0.5}, {"source": "yolo"}),
        ({"shift": 1}, {}),
    ],
)
@pytest.mark.parametrize("rule", CROP_RULES)
def test_reexported_frames_keep_their_group_and_split(changes, options, rule):
    project = Project(crop=rule)
    splits = collect_splits(project.start(JANUARY))
    photos = [
        photo._replace(split="val" if photo.seed < 3 else "train", **changes) for photo in JANUARY
    ]
    summary = project.update(photos, **options)
    assert (summary.added_frames, summary.replaced_frames) == (0, 8)
    rows = project.crop()
    assert collect_splits(rows) == splits
    assert collect_samples(rows) == list_expected_samples(photos)
    assert Split(SHARDS / "train").experiences == [1]


def test_export_that_changes_nothing_adds_no_increment():
    project = Project()
    leaking_copy = Photo("copy", 0, split="val", scale=1.5)
    project.start([*JANUARY, leaking_copy])
    files = read_directory_files(HISTORY_DIRECTORY)
    assert not project.update([*JANUARY, leaking_copy], source="yolo", suffix="jpg").has_changes
    assert read_directory_files(HISTORY_DIRECTORY) == files


@pytest.mark.parametrize("source", ["coco", "yolo"])
def test_frame_reexported_without_boxes_loses_them(source):
    project = Project()
    project.start(JANUARY)
    project.update([JANUARY[0]._replace(labels=(None, None)), JANUARY[1]], source=source)
    assert collect_samples(project.crop()) == list_expected_samples(JANUARY[1:])


@pytest.mark.parametrize("scale", [1, 1.5])
@pytest.mark.parametrize("rule", CROP_RULES)
def test_fixed_camera_with_repeated_names_replaces_nothing_and_keeps_a_validation_set(scale, rule):
    def make_image(seed):
        image = add_noise(make_photo(0), seed, amplitude=2)
        image.paste(make_photo(seed + 1, (8, 6)), (16, 15))
        return image

    project = Project(crop=rule, crop_size=64)
    write_export([Photo(f"{index}", index) for index in range(20)], make_image=make_image)
    project.crop()
    project.create_history()
    photos = [Photo(f"{index}", index + 20, scale=scale) for index in range(20)]
    summary = project.update(photos, make_image=make_image)
    assert (summary.added_frames, summary.replaced_frames, summary.unchanged_frames) == (20, 0, 0)
    assert {row["increment"] for row in project.crop() if row["split"] == "val"} == {1, 2}


def test_summary_names_new_absent_and_taken_over_classes_and_rename_covers_the_history():
    project = Project()
    project.start(JANUARY + make_photos([8], labels=("tram", "van")))
    summary = project.update(make_photos(range(3), labels=("Coach", "CAR")))
    assert (summary.new_classes, summary.absent_classes) == (["Coach"], ["bus", "tram", "van"])
    assert summary.takeovers == {("bus", "Coach"): 3}
    rows = Project(rename={"bus": "coach"}, classes=["coach", "tram"]).crop()
    assert sorted(row["label"] for row in rows) == ["Coach"] * 8 + ["tram"]
    assert sum(row.get("source_label") == "bus" for row in rows) == 5


def test_new_frame_takes_the_split_of_its_group_and_is_dropped_if_it_joins_two():
    project = Project()
    project.start(JANUARY + [Photo("a_frame_1", 20), Photo("b_frame_1", 21, split="val")])
    photos = [Photo("a_frame_2", 22, split="val"), Photo("b_frame_2", 23)]
    summary = project.update([*photos, Photo("a_frame_3", 6, scale=1.5)])
    splits = collect_splits(project.crop())
    assert splits["a_frame_2"] == splits["a_frame_1"]
    assert splits["b_frame_2"] == splits["b_frame_1"]
    assert "a_frame_3" not in splits
    assert sum(summary.drop_counts.values()) == 2


def test_directory_of_a_known_class_is_a_class():
    def write_tracks(labels, seed):
        for label in labels:
            for index in range(8):
                image = make_photo([seed, index, *label.encode()])
                save_image(image, f"{label}/track_{index // 2:02d}/{index % 2}.png")

    project = Project()
    write_tracks(["red", "green"], seed=0)
    project.crop()
    project.create_history()
    write_tracks(["red"], seed=1)
    assert project.update().added_frames == 8
    assert {row["label"] for row in project.crop() if row["increment"] == 2} == {"red"}


@pytest.mark.parametrize("rule", CROP_RULES)
def test_resized_image_moved_to_another_class_directory_is_a_correction(rule):
    project = Project(crop=rule)
    for index in range(4):
        save_image(make_photo(index), f"{'ab'[index % 2]}/{index // 2}.png")
    assert sum(row["split"] == "val" for row in project.crop()) in (1, 2)
    project.create_history()
    save_image(make_photo(2).resize((120, 80)), "b/1.jpg")
    assert project.update().changed_labels == 1
    assert sorted(row["label"] for row in project.crop()) == ["a", "b", "b", "b"]


def test_creation_is_repeatable_and_counts_the_samples_that_it_lacks():
    project = Project(classes=["car"])
    write_export(JANUARY)
    project.crop()
    assert project.create_history() == 8
    files = read_directory_files(HISTORY_DIRECTORY)
    DATASET_ROOT.mkdir()
    project.create_history()
    assert read_directory_files(HISTORY_DIRECTORY) == files
    assert len(Project().crop()) == 8
    assert project.update(JANUARY).replaced_frames == 8
    assert collect_samples(Project().crop()) == list_expected_samples(JANUARY)


def test_history_from_format_1_keeps_the_experience_and_recognizes_frames():
    project = Project(rename={"bus": "car", "car": "van"})
    write_export(JANUARY)
    project.crop()
    for path in SHARDS.rglob("*.json"):
        content = load_json(path) | {"format": 1}
        for entry in content.get("shards", []):
            entry["samples"] = [row[:5] for row in entry["samples"]]
        path.write_text(json.dumps(content))
    (SHARDS / "frames.json").unlink()
    digest = compute_digest()
    project.create_history()
    project.crop()
    assert compute_digest() == digest
    summary = project.update([JANUARY[0]._replace(labels=("car", "car")), *JANUARY[1:]])
    assert (summary.added_frames, summary.replaced_frames, summary.changed_labels) == (0, 1, 1)


def test_dropping_the_newest_increment_restores_replaced_frames():
    project = Project()
    project.start(JANUARY)
    project.update(make_photos([0, 10], labels=("tram", "van")))
    newest_directory = project.history.list_directories()[-1]
    project.history.drop_newest().save()
    assert project.history.list_obsolete_directories() == [newest_directory]
    assert collect_samples(project.crop()) == list_expected_samples(JANUARY)


@pytest.mark.parametrize("overrides", [{"crop_size": 32}, {"min_area": 4}, {"val_seed": 1}])
def test_parameters_that_cannot_apply_to_stored_samples_are_rejected(overrides):
    Project().start(JANUARY)
    with pytest.raises(LifelaneError, match=f"data.{min(overrides)} is .*Restore that value"):
        Project(**overrides).crop()


def test_missing_or_corrupt_increment_is_reported():
    project = Project()
    project.start(JANUARY)
    (directory,) = project.history.list_directories()
    Path(directory, "thumbnails.npy").write_bytes(b"")
    with pytest.raises(LifelaneError, match="is corrupt.*dvc checkout"):
        project.crop()
    shutil.rmtree(directory)
    with pytest.raises(LifelaneError, match="is missing.*dvc pull"):
        project.crop()


@pytest.mark.parametrize(("distorted_count", "replaced_count"), [(2, 8), (6, 2)])
def test_one_distorted_box_is_tolerated_only_if_most_frames_match(distorted_count, replaced_count):
    def distort_photo(seed):
        image = make_photo(seed)
        if seed < distorted_count:  # the two changes cancel in the thumbnail
            pixels = np.array(image, int)
            pixels[16:20, 18:21] += 60
            pixels[16:20, 21:24] -= 60
            image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
        return image

    project = Project(crop_size=32)
    project.start(make_photos(range(8)))
    summary = project.update(make_photos(range(8), scale=2), make_image=distort_photo)
    assert summary.replaced_frames == replaced_count


def make_textured_photo(seed):
    """Return an image with sharp edges, which nearest-neighbor resizing displaces."""
    return make_noise_image(seed, (24, 16)).resize((192, 128), Image.Resampling.NEAREST)


@pytest.mark.parametrize("scale", [0.9, 1.3, 2.6])
@pytest.mark.parametrize("rule", CROP_RULES)
def test_reexport_with_nearest_neighbor_resizing_replaces_its_frames(scale, rule):
    project = Project(crop=rule, crop_size=32)
    write_export(make_photos(range(8), scale=2), make_image=make_textured_photo)
    project.crop()
    project.create_history()
    options = {"make_image": make_textured_photo, "resampling": Image.Resampling.NEAREST}
    summary = project.update(make_photos(range(8), scale=scale), suffix="jpg", **options)
    assert (summary.added_frames, summary.replaced_frames) == (0, 8)


@pytest.mark.parametrize("source", ["coco", "yolo", "csv"])
def test_export_with_only_a_validation_split_adds_its_new_groups_to_val(source):
    project = Project()
    expected_splits = collect_splits(project.start(make_photos(range(6))))
    photos = make_photos(range(14, 3, -1), split="val")
    write_export(photos, source)
    if source == "csv":
        (DATASET_ROOT / "val").rename(DATASET_ROOT / "extra")
        rows = [
            f"extra/images/{photo.stem}.png,val,{label},{x},{y},{x + width},{y + height}\n"
            for photo in photos
            for label, (x, y, width, height) in photo.list_boxes()
        ]
        header = "file,split,label,xmin,ymin,xmax,ymax\n"
        (DATASET_ROOT / "labels.csv").write_text(header + "".join(rows))
    assert project.update().added_frames == 9
    splits = collect_splits(project.crop())
    assert {splits.pop(f"p{seed}")[0] for seed in range(6, 15)} == {"val"}
    assert splits == expected_splits
