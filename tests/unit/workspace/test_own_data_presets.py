"""The defaults for the user's own data must not destroy what distinguishes two classes."""

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps

from lifelane import Learner
from lifelane.common.config import merge_params, read_yaml
from lifelane.learn.config import ResolvedConfig
from lifelane.methods.registry import METHODS
from lifelane.workspace.use import OWN_DATA_FILE, find_presets

DEFAULTS = read_yaml(OWN_DATA_FILE)


def make_background(rng, size):
    return Image.fromarray(rng.integers(60, 140, (4, 4), np.uint8)).resize(size).convert("RGB")


def draw_edge_mark(rng, label):
    image, x, y = make_background(rng, (320, 180)), rng.choice([4, 276]), rng.integers(140)
    image.paste(("red", "green")[label], (x, y, x + 40, y + 40))
    return image


def draw_arrow(rng, label):
    image = make_background(rng, (112, 112))
    outline = np.array([(-36, -8), (8, -8), (8, -28), (36, 0), (8, 28), (8, 8), (-36, 8)])
    ImageDraw.Draw(image).polygon((outline + rng.integers(48, 64, 2)).ravel().tolist(), "white")
    return ImageOps.mirror(image) if label else image


def test_presets_of_all_formats_share_the_defaults():
    presets = {name: read_yaml(path) for name, path in find_presets().items()}
    names = {name for name, preset in presets.items() if preset.get("own_data")}
    assert names == {"coco", "yolo", "voc", "cvat", "labelme", "csv", "folders", "webdataset"}


@pytest.mark.parametrize("method", METHODS)
def test_no_method_flips(method):
    params = merge_params(DEFAULTS, read_yaml(find_presets()["tuned-vit"])) | {"method": method}
    config = ResolvedConfig.from_params(params, METHODS)
    options = config.options.model_dump()
    assert not options.get("mirror")
    assert not options.get("augment", config.train.augment.model_dump())["flip"]


@pytest.mark.parametrize(("draw_image", "train_count"), [(draw_edge_mark, 12), (draw_arrow, 100)])
def test_marks_at_the_edge_and_mirrored_classes_are_learned(draw_image, train_count):
    learner, rng = Learner(**DEFAULTS), np.random.default_rng(0)

    def draw_images(count_per_class):
        labels = np.repeat(range(2), count_per_class)
        return [draw_image(rng, label) for label in labels], labels.astype(str).tolist()

    learner.observe(*draw_images(train_count))
    images, labels = draw_images(10)
    assert np.mean(np.array(learner.predict(images).labels) == labels) >= 0.95
