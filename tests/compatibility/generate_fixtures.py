"""Write the archives that test_format_2.py reads. This script runs against lifelane 0.2.0 only.

    VENV_OF_0.2.0/bin/python generate_fixtures.py OUTPUT_DIRECTORY

It documents how the committed archives were made. Never regenerate them to make a test pass:
users have files like these.

Backbone weights are random but sparse or ternary, so that xz compresses them. The input images
are stored too, so that the tests do not depend on a random number generator.
"""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tarfile
from contextlib import chdir, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import timm
import torch
from PIL import Image
from ruamel.yaml import YAML
from safetensors.torch import save_file

import lifelane
from lifelane import Learner

CROP_SIZE = 8
ACTIVE_CHANNEL_COUNT = 8
CLASS_NAMES = ["bus", "car", "tram", "van", "bicycle"]
CLASS_COLORS = np.array(
    [[190, 70, 70], [70, 190, 70], [70, 70, 190], [190, 190, 70], [70, 190, 190]]
)
RESNET = {"backbone": "test_resnet", "weights": "resnet.safetensors", "input_size": 64}
VIT = {"backbone": "test_vit", "weights": "vit.safetensors", "input_size": 32}
FEATURE_METHODS = ("feature_replay", "slda", "ranpac")

# Case name: method, its options, and `train` parameters. Replay buffers are smaller than the
# stream, so that eviction depends on the saved counters.
CASES = {
    "finetune": ("finetune", {}, {}),
    "replay": ("replay", {"memory": 24}, {}),
    "replay-mid-stream": ("replay", {"memory": 24}, {"momentum": 0.9, "lr": 0.002}),
    "joint": ("joint", {}, {}),
    "cwr": ("cwr", {}, {}),
    "cwr_replay": ("cwr_replay", {"per_class": 8}, {}),
    "lwf": ("lwf", {}, {}),
    "icarl": ("icarl", {"memory": 24}, {"prior": 0.5}),
    # Gradient noise would make the sparse weights dense, and comes from torch's generator.
    "eeil": ("eeil", {"memory": 24, "noise": 0}, {}),
    "bic": ("bic", {"memory": 24}, {}),
    "lucir": ("lucir", {"memory": 24}, {"lr": 0.002}),
    "der": ("der", {"memory": 24}, {}),
    "er_ace": ("er_ace", {"memory": 24}, {"lr": 0.002}),
    "adjusted_replay": ("adjusted_replay", {"memory": 24, "averaging": 0.8}, {"prior": 0.5}),
    "adjusted_replay-epochs": ("adjusted_replay", {"memory": 24}, {"epochs": 2, "prior": 0.5}),
    # Calibration folds follow a hash of the features, which changes with the CPU's rounding.
    "feature_replay": ("feature_replay", {"calibration": False}, {"prior": 0.5}),
    "slda": ("slda", {"shrinkage": 0.5}, {"prior": 0.5}),
    "ranpac": ("ranpac", {"width": 96}, {}),
}


def make_images(labels, seed):
    """Return uint8 images (N, H, W, 3) of noise around each label's color."""
    noise = np.random.default_rng(seed).integers(-60, 60, (len(labels), CROP_SIZE, CROP_SIZE, 3))
    return (CLASS_COLORS[labels][:, None, None] + noise).astype(np.uint8)


def make_probe_images():
    """Return an image per class, then blends of two classes, which saturate no probability."""
    images = make_images([0, 1, 2, 3, 4], seed=99)
    first, second = np.triu_indices(len(images), 1)
    return np.concatenate([images, images[first] // 2 + images[second] // 2])


def get_class_names(labels):
    return [CLASS_NAMES[label] for label in labels]


def write_resnet_weights(path):
    """Zero all but the first channels. Behind a ReLU, those stay zero during training."""
    torch.manual_seed(0)
    backbone = timm.create_model(RESNET["backbone"], num_classes=0, zero_init_last=False)
    for parameter in backbone.requires_grad_(False).parameters():
        parameter[ACTIVE_CHANNEL_COUNT:] = 0
        if parameter.ndim == 4:
            parameter[:, ACTIVE_CHANNEL_COUNT:] = 0
            parameter *= 10  # BatchNorm cancels the scale; smaller updates amplify rounding less
    save_file(backbone.state_dict(), path)


def write_vit_weights(path):
    torch.manual_seed(0)
    backbone = timm.create_model(VIT["backbone"], num_classes=0, img_size=VIT["input_size"])
    for parameter in backbone.requires_grad_(False).parameters():
        if parameter.ndim > 1:
            values = torch.randn_like(parameter)
            parameter.copy_(torch.where(values.abs() > 2, values.sign() / 8, 0))
    save_file(backbone.state_dict(), path)


def serialize_prediction(prediction):
    scores = prediction.unfamiliarity
    return {
        "classes": prediction.classes,
        "probabilities": prediction.probabilities.tolist(),
        "unfamiliarity": None if scores is None else scores.tolist(),
    }


def train_experience(learner, labels, seed):
    with learner.experience(get_class_names(labels)):
        learner.observe(make_images(labels, seed), get_class_names(labels))


def generate_learners(output_directory):
    write_resnet_weights(RESNET["weights"])
    write_vit_weights(VIT["weights"])
    probe_images, next_labels, expected = make_probe_images(), [0, 3] * 10, {}
    for case, (method, options, train) in CASES.items():
        learner = Learner(
            method,
            device="cpu",
            data={"crop_size": CROP_SIZE},
            model=(VIT if method in FEATURE_METHODS else RESNET) | {"precision": "float32"},
            train=train,
            methods={method: options},
        )
        train_experience(learner, [0, 1, 0] * 20, seed=0)
        train_experience(learner, [1, 2] * 20, seed=1)
        if case == "replay-mid-stream":  # saves the optimizer state and an incomplete batch
            labels = [0, 1, 2] * 4 + [2]
            learner.observe(make_images(labels, seed=3), get_class_names(labels))
        learner.save(output_directory / f"{case}.learner.safetensors")
        learner.export(output_directory / f"{case}.snapshot.safetensors")
        before = serialize_prediction(learner.predict(probe_images))
        if case == "replay-mid-stream":
            learner.observe(make_images(next_labels, seed=2), get_class_names(next_labels))
        else:
            train_experience(learner, next_labels, seed=2)
        after = serialize_prediction(learner.predict(probe_images))
        expected[case] = {"before": before, "after": after}
    (output_directory / "expected.json").write_text(json.dumps(expected))
    np.savez(
        output_directory / "inputs.npz",
        probe_images=probe_images,
        next_images=make_images(next_labels, seed=2),
        next_labels=get_class_names(next_labels),
    )


def write_increment(directory, class_labels, seed):
    """Write a data set of class directories, with 20 train and 8 val images per class."""
    labels = class_labels * 28
    for index, image in enumerate(make_images(labels, seed)):
        split = "train" if index < 20 * len(class_labels) else "val"
        path = directory / split / CLASS_NAMES[labels[index]] / f"{directory.name}-{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path)


def run_command(*command):
    subprocess.run(command, check=True)


@contextmanager
def edit_params():
    yaml, path = YAML(), Path("params.yaml")
    yaml.preserve_quotes, yaml.width = True, 200
    params = yaml.load(path)
    yield params
    yaml.dump(params, path)


def configure_project():
    with edit_params() as params:
        params["device"] = "cpu"
        params["demo"]["scale"] = 0.05
        params["data"]["crop_size"] = CROP_SIZE
        params["scenario"]["chunks"] = 2
        params["model"].update(VIT, weights="data/inputs/vit.safetensors", precision="float32")
    write_vit_weights(params["model"]["weights"])
    run_command("dvc", "add", params["model"]["weights"])


def run_pipeline(data_root):
    with edit_params() as params:
        params["data"]["root"] = data_root  # `use` and `update` write an absolute path
    run_command("dvc", "repro")


def remove_demo_data():
    """Remove the demo stage's output, also from DVC's cache. `dvc repro` generates it again."""
    for path in Path("data/demo").rglob("*"):
        if path.is_file():
            digest = hashlib.md5(path.read_bytes()).hexdigest()
            Path(".dvc/cache/files/md5", digest[:2], digest[2:]).unlink(missing_ok=True)
    shutil.rmtree("data/demo")


def generate_project(output_directory):
    """Write a project after two increments, without their raw data, and a third increment."""
    write_increment(output_directory / "march", [2, 3, 4], seed=12)
    (output_directory / "probe").mkdir()
    for index, image in enumerate(make_probe_images()):
        Image.fromarray(image).save(output_directory / "probe" / f"{index:02d}.png")
    run_command("lifelane", "init", output_directory / "project")
    with chdir(output_directory / "project"):
        write_increment(Path("raw/january"), [0, 1], seed=10)
        write_increment(Path("raw/february"), [2, 3], seed=11)
        run_command("lifelane", "use", "folders", "--data", "raw/january")
        configure_project()
        run_pipeline("raw/january")
        run_command("lifelane", "update", "--data", "raw/february")
        run_pipeline("raw/february")
        run_command("lifelane", "check")
        run_command("lifelane", "predict", "../probe", "-o", "../predictions.json")
        remove_demo_data()
        for directory in ("raw", ".git", ".dvc/tmp"):
            shutil.rmtree(directory)


def clear_tar_metadata(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def write_archive(directory, path):
    with tarfile.open(path, "w:xz", preset=9) as archive:
        for child in sorted(directory.iterdir()):
            archive.add(child, child.name, filter=clear_tar_metadata)


def main():
    if lifelane.__version__ != "0.2.0":
        sys.exit(f"This script requires lifelane 0.2.0, but {lifelane.__version__} is installed.")
    output_directory = Path(sys.argv[1]).absolute()
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    for name, generate in (("learners", generate_learners), ("project", generate_project)):
        with TemporaryDirectory() as working_directory, chdir(working_directory):
            Path(name).mkdir()
            generate(Path(name).absolute())
            write_archive(Path(name), output_directory / f"format-2-{name}.tar.xz")


if __name__ == "__main__":
    main()
