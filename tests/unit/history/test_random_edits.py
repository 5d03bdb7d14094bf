"""Random sequences of add, re-export, correct, rename and erase, against fresh projects."""

import random
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
from history_support import (
    CROP_RULES,
    SHARDS,
    Photo,
    Project,
    collect_samples,
    collect_splits,
    get_stem,
    list_expected_samples,
    write_export,
)
from support import SHALLOW_MODEL, make_tiny_params

from lifelane import Predictor
from lifelane.common.grouping import group_by_key
from lifelane.data.corrections import CORRECTIONS_FILE, CORRECTIONS_HEADER
from lifelane.pipeline.train import train
from lifelane.shards.format import Split

CLASSES = ["bus", "car", "van"]
ACTIONS = ["add", "reexport", "correct", "rename", "erase"]


class ReferenceModel:
    """The expected data, kept in dictionaries by frame stem."""

    def __init__(self):
        self.photos, self.increments, self.corrections, self.renames = {}, {}, {}, {}
        self.erased, self.increment_count = set(), 0

    def add_export(self, photos):
        self.increment_count += 1
        for photo in (item for item in photos if item.stem not in self.erased):
            previous = self.photos.get(photo.stem)
            if not previous or previous.list_boxes() != photo.list_boxes():
                self.photos[photo.stem] = photo
            self.increments.setdefault(photo.stem, self.increment_count)

    def iter_final_photos(self):
        """Yield the newest version of each frame, with its corrected and renamed labels."""
        for stem, photo in self.photos.items():
            labels = [self.corrections.get((stem, i), name) for i, name in enumerate(photo.labels)]
            if stem not in self.erased:
                yield photo._replace(labels=[self.renames.get(name, name) for name in labels])

    def list_samples(self):
        return sorted(
            sample
            for photo in self.iter_final_photos()
            for sample in list_expected_samples([photo], self.increments[photo.stem])
        )


class RandomEditor:
    """Applies the same random edits to a project and to a reference model."""

    def __init__(self, seed, project):
        self.generator, self.project, self.model = random.Random(seed), project, ReferenceModel()

    def iter_states(self):
        """Yield the shards' rows after the first export and after each edit."""
        self.model.add_export(photos := self._draw_photos(9))
        yield (rows := self.project.start(photos))
        CORRECTIONS_FILE.write_text(CORRECTIONS_HEADER)
        for action in self.generator.sample(ACTIONS * 2, 10):
            self._apply_action(action, self.generator.choice(rows))
            yield (rows := self.project.crop())

    def _draw_photos(self, count):
        seeds = range(len(self.model.photos), len(self.model.photos) + count)
        return [Photo(f"clip{n // 2}_frame_{n}", n, self._draw_labels()) for n in seeds]

    def _draw_labels(self):
        return self.generator.choice(CLASSES), "car"

    def _redraw_photo(self, photo):
        return photo._replace(
            labels=self._draw_labels(),
            split=self.generator.choice(["train", "val"]),
            scale=self.generator.choice([1, 1.25, 1.5]),
            shift=self.generator.randrange(2),
        )

    def _apply_action(self, action, row):
        generator, project, model = self.generator, self.project, self.model
        if action in ("add", "reexport"):
            photos = self._draw_photos(3)
            if action == "reexport":
                photos += map(self._redraw_photo, generator.sample(list(model.photos.values()), 6))
            source, suffix = generator.choice(["coco", "yolo"]), generator.choice(["png", "jpg"])
            photos = [photo._replace(suffix=suffix) for photo in photos]
            project.update(photos, source=source)
            model.add_export(photos)
        elif action == "correct":
            key = (get_stem(row), int(row["box"][0] > 30))
            label = model.corrections.setdefault(key, generator.choice([*CLASSES, "tram"]))
            with CORRECTIONS_FILE.open("a") as file:
                file.write(f"{row['id']},,,,,,,{label}\n")
        elif action == "rename":
            model.renames[generator.choice(["bus", "van"])] = generator.choice(["car", "coach"])
            project.overrides["rename"] = model.renames
        else:
            project.erase(generator.choice([row["id"], row["frame"]]))
            model.erased.add(get_stem(row))


def list_final_photos(model, rows):
    """Return the final data. A split depends on the order of arrival, so it comes from `rows`."""
    splits = collect_splits(rows)
    return [photo._replace(split=splits[photo.stem][0]) for photo in model.iter_final_photos()]


def enter_new_directory(name):
    Path(name).mkdir()
    return chdir(name)


def describe_samples(rows):
    """Return all that is independent of increments. A group is described by its members."""
    groups = group_by_key(rows, lambda row: row["group"])
    return {
        row["id"]: (
            *(row[key] for key in ("frame", "box", "label", "split")),
            row["pixels"].tobytes(),
            {member["id"] for member in groups[row["group"]]},
        )
        for row in rows
    }


def train_model(method, output_directory="results"):
    """Run the train stage, and return the path of the last snapshot."""
    data = {"source": "history", "crop": Split(SHARDS / "train").crop}
    params = make_tiny_params(method, model=SHALLOW_MODEL, data=data)
    train(params, SHARDS / "train", Path(output_directory))
    return max(Path(output_directory).absolute().glob("snapshots/experience_*"))


@pytest.mark.parametrize("seed", range(4))
def test_edited_history_equals_one_export_of_the_final_data_and_no_group_changes_its_split(seed):
    rule = CROP_RULES[seed % 2]
    editor, splits = RandomEditor(seed, Project(crop=rule)), {}
    for rows in editor.iter_states():
        assert collect_samples(rows) == editor.model.list_samples()
        assert len({row["id"] for row in rows}) == len(rows)
        for stem, split_and_group in collect_splits(rows).items():
            assert splits.setdefault(stem, split_and_group) == split_and_group
        clip_splits = {(row["frame"].partition("_")[0], row["split"]) for row in rows}
        assert len(clip_splits) == len(dict(clip_splits))
        assert len(set(splits.values())) == len({group for _, group in splits.values()})

    # The sums of slda do not depend on how the samples are divided into experiences.
    images = [row["pixels"] for row in rows]
    actual = Predictor.load(train_model("slda")).predict(images)
    with enter_new_directory("one export"):
        write_export(list_final_photos(editor.model, rows))
        assert describe_samples(Project(crop=rule).crop()) == describe_samples(rows)
        expected = Predictor.load(train_model("slda")).predict(images)
    assert actual.labels == expected.labels
    columns = list(map(actual.classes.index, expected.classes))
    np.testing.assert_allclose(actual.probabilities[:, columns], expected.probabilities, atol=1e-3)


@pytest.mark.parametrize(
    ("seed", "method", "rule"), [(4, "replay", "square"), (5, "feature_replay", "context")]
)
def test_model_trained_after_each_edit_has_the_bytes_of_an_unedited_history(seed, method, rule):
    editor = RandomEditor(seed, Project(crop=rule))
    for _ in editor.iter_states():
        actual = train_model(method)

    photos = list_final_photos(editor.model, editor.project.crop())
    first, *others = group_by_key(photos, lambda item: editor.model.increments[item.stem]).values()
    with enter_new_directory("no edits"):
        project = Project(crop=rule, val_fraction=0)
        project.start(first)
        for export in others:
            project.update(export)
        project.crop()
        assert train_model(method).read_bytes() == actual.read_bytes()
