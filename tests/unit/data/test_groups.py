"""Tracks, bursts, videos and near-duplicates form groups, which lie in one split."""

import os
from collections import Counter

import numpy as np
import pytest
from dataset_factories import (
    CLASS_LIST,
    DATASET_ROOT,
    CocoDataset,
    CroppedDataset,
    add_noise,
    make_photo,
    make_tar_members,
    save_image,
    write_class_directories,
    write_file,
    write_tar,
)
from scipy.sparse.csgraph import connected_components
from support import load_json

from lifelane import LifelaneError
from lifelane.data import extraction, similarity
from lifelane.data.splits import LEAKAGE_REASON
from lifelane.shards.format import Split

INCREMENTS = {"kind": "increments"}


def count_group_sizes(dataset):
    """Return the number of groups of each size, after checking that none spans two splits."""
    groups = [{row["group"] for row in rows} for rows in dataset.rows.values()]
    assert sum(map(len, groups)) == len(set.union(*groups))
    return Counter(Counter(row["group"] for row in dataset.all_rows).values())


@pytest.mark.parametrize(
    ("template", "group_size"),
    [
        ("track_{:02d}/{}", 3),
        ("ride{}_frame_{:03d}", 3),
        ("video{}-{:04d}", 3),
        ("a{}_mp4-{}_jpg.rf.0f", 3),
        ("IMG_{}{}", 1),
        ("{:03d}{:03d}", 1),
        ("frame_{}{}", 1),
        ("2024_{}_{}", 1),
    ],
)
def test_names_identify_sequences_but_counters_do_not(template, group_size):
    for index in range(30):
        name = template.format(*divmod(index, 3))
        save_image(make_photo(index), f"{'ab'[index // 15]}/{name}.png")
    dataset = CroppedDataset("folders")
    assert count_group_sizes(dataset) == {group_size: 30 // group_size}
    assert {row["label"] for row in dataset.rows["val"]} == {"a", "b"}
    assert "groups of related frames are held out" in dataset.manifest["notes"][0]


def test_burst_shared_with_train_is_dropped_from_val():
    dataset = CocoDataset()
    dataset.update_entries("images", lambda image: {"seq_id": image["id"] // 2})
    shards = dataset.make_shards()
    assert load_json(shards / "manifest.json")["dropped"] == {LEAKAGE_REASON: 3}
    assert len({sample.group for sample in Split(shards / "val").list_samples()}) == 1


def test_track_numbers_may_restart_in_each_split():
    for index in range(16):
        split, label = ["train", "val"][index // 8], "ab"[index // 4 % 2]
        save_image(make_photo(index), f"{split}/{label}/track_{index // 2 % 2}/{index % 2}.png")
    assert count_group_sizes(CroppedDataset("folders")) == {2: 8}


def test_recompressed_and_renamed_copies_are_dropped_from_val():
    for index in range(8):
        save_image(make_photo(index), f"train/{'ab'[index % 2]}/IMG_{index}.png")
    save_image(make_photo(7), "val/b/IMG_7.jpg", quality=50)
    save_image(make_photo(6).resize((48, 32)), "val/a/other.jpg")
    save_image(make_photo(20), "val/a/IMG_0.jpg")
    assert CroppedDataset("folders").get_frame_names("val") == {"a/IMG_0.jpg"}


@pytest.mark.parametrize("template", ["{label}/{index}.png", "{label}/v_frame_{index}.png"])
def test_classes_of_similar_images_are_split_into_contiguous_runs(template):
    for seed, label in enumerate("abc"):
        for index in range(20):
            image = add_noise(make_photo(seed), [seed, index])
            save_image(image, template.format(label=label, index=index))
    dataset = CroppedDataset("folders")
    assert count_group_sizes(dataset) == {2: 30}
    assert {row["label"] for row in dataset.rows["val"]} == set("abc")
    assert "contiguous runs" in dataset.manifest["notes"][0]


def test_tracks_of_a_fixed_camera_stay_whole():
    for index in range(30):
        name = f"{'ab'[index // 15]}/track_{index // 3}/{index}.png"
        save_image(add_noise(make_photo(0), index), name)
    assert count_group_sizes(CroppedDataset("folders")) == {3: 10}


def test_hold_out_leaves_every_class_in_train():
    write_class_directories(indices=range(2), classes=list("abcdef"))
    dataset = CroppedDataset("folders", val_fraction=0.9)
    assert {row["label"] for row in dataset.rows["train"]} == set("abcdef")
    assert dataset.rows["val"]


def test_increment_sorted_by_class_is_shuffled():
    write_file("classes.txt", CLASS_LIST)
    members = make_tar_members(range(15))
    write_tar("0.tar", [(f"{int(name[:3]) % 2}{name}", content) for name, content in members])
    rows = CroppedDataset("webdataset", INCREMENTS, val_fraction=0).rows["train"]
    assert len({row["label"] for row in rows[:15]}) == 2


def test_unknown_class_names_are_tolerated_unless_nothing_remains():
    write_class_directories()
    dataset = CroppedDataset("folders", classes=["fern", "oak"], rename={"ivy": "fern"})
    assert dataset.manifest["classes"] == ["fern"]
    assert any("lacks: ivy, oak." in note for note in dataset.manifest["notes"])
    with pytest.raises(LifelaneError, match="data.classes.*'oak'"):
        CroppedDataset("folders", classes=["oak"])


def test_each_frame_is_decoded_once_and_a_file_that_arrives_meanwhile_is_an_error(monkeypatch):
    write_class_directories()
    decode_frame, paths = extraction.decode_frame, []

    def record_path(frame):
        paths.append(frame.path)
        write_file("fern/late.png", b"")
        return decode_frame(frame)

    monkeypatch.setattr(extraction, "decode_frame", record_path)
    with pytest.raises(LifelaneError, match="late.png was added, changed or deleted"):
        CroppedDataset("folders")
    assert sorted(paths) == sorted(DATASET_ROOT.glob("*/?.png"))
    assert not os.path.exists("shards")


def test_annotations_digest_covers_dropped_annotations():
    dataset, digests = CocoDataset(), set()
    for width in (2, 3):
        dataset.train["annotations"][0]["bbox"][2] = width
        digests.add(
            load_json(dataset.make_shards(min_area=99) / "manifest.json")["annotations_digest"]
        )
    assert len(digests) == 2


def test_indexed_search_agrees_with_all_pairs(monkeypatch):
    monkeypatch.setattr(similarity, "CELL_SIZE", 20)
    monkeypatch.setattr(similarity, "BLOCK_SIZE", 16)
    generator = np.random.default_rng(0)
    originals = generator.integers(10, 245, (100, 256))
    sources = generator.integers(100, size=300)
    thumbnails = (originals[sources] + generator.integers(-10, 10, (300, 256))).astype(np.uint8)
    _, expected = connected_components(np.corrcoef(thumbnails) > 0.95)
    labels = similarity.merge_near_duplicates(np.arange(300), thumbnails)
    assert np.array_equal(labels[:, None] == labels, expected[:, None] == expected)
    indices = similarity.find_near_duplicates(thumbnails, originals[:90].astype(np.uint8))
    assert np.array_equal(indices, np.where(sources < 90, sources, -1))
