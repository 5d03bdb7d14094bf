"""The Python names that the manual and changelog of 0.2.0 show must work in every later version.

own_methods/ is a user's `methods/` directory. A renamed hook raises no error there: the override
is just never called. So each override records its calls, and these tests check the records.
They use no shared test helper, so a refactoring must not need to edit them.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from lifelane import Learner, LifelaneError, Prediction, Predictor

CROP_SIZE = 8
CLASS_COLORS = {"bus": (190, 70, 70), "car": (70, 190, 70), "tram": (70, 70, 190)}
EXPERIENCES = (["bus", "car"] * 5, ["car", "tram"] * 5)
MODEL = {"backbone": "resnet32", "weights": "random", "input_size": 8, "precision": "float32"}
PARAMS = {"device": "cpu", "seed": 0, "data": {"crop_size": CROP_SIZE}, "model": MODEL}

ALGORITHM_HOOKS = {
    *("variant", "model_params", "setup", "is_balanced", "check", "classes_added", "begin"),
    *("end", "samples_held", "weights_held"),
}
METHOD_HOOKS = ALGORITHM_HOOKS | {
    *("augment", "epochs", "phases", "fresh_per_batch", "batches", "training_logits", "loss"),
    *("edit_gradients", "after_step", "after_batch", "snapshot", "make_teacher", "parameters"),
    "weight_groups",
}
FEATURE_METHOD_HOOKS = ALGORITHM_HOOKS | {"observe", "fit"}
REHEARSAL_HOOKS = {
    *("setup", "quota", "check", "phases", "with_exemplars", "herd", "unit_features", "encode"),
    "samples_held",
}
REPLAY_HOOKS = {"setup", "fresh_per_batch", "batches", "after_batch", "samples_held"}


@pytest.fixture(autouse=True)
def enter_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("DVC_ROOT", raising=False)
    torch.set_num_threads(1)
    shutil.copytree(Path(__file__).with_name("own_methods"), "methods")
    options = {"recent_replay": {"memory": 8, "smoothing": 0.1}}
    params = PARAMS | {"method": "recent_replay", "methods": options}
    Path("params.yaml").write_text(json.dumps(params))


def make_images(labels, size=CROP_SIZE):
    colors = np.array([CLASS_COLORS[label] for label in labels])
    noise = np.random.default_rng(0).integers(-60, 60, (len(labels), size, size, 3))
    return (colors[:, None, None] + noise).astype(np.uint8)


def make_learner(method, **sections):
    return Learner(method, **PARAMS | sections)


def train_experiences(learner, experiences=EXPERIENCES):
    for labels in experiences:
        with learner.experience(labels):
            learner.observe(make_images(labels), labels)
    return learner


def predict_probabilities(model):
    return model.predict(make_images(list(CLASS_COLORS))).probabilities


def read_records():
    return [json.loads(line) for line in Path("records.jsonl").read_text().splitlines()]


def read_recorded_values(name):
    return [value for record_name, value in read_records() if record_name == name]


def test_learner_observes_predicts_saves_and_exports():
    learner = Learner(**PARAMS)  # the default method needs no experience boundaries
    labels = EXPERIENCES[0]
    images = make_images(labels)
    learner.observe(images=images, labels=labels)
    prediction = learner.predict(images=images)
    assert isinstance(prediction, Prediction)
    assert prediction.classes == ["bus", "car"]
    assert prediction.probabilities.shape == (10, 2)
    assert prediction.labels == [prediction.classes[i] for i in prediction.probabilities.argmax(1)]

    learner.save(path="learner.safetensors")
    learner.export(path="snapshot.safetensors")
    for model in (
        Learner.load(path="learner.safetensors", device="cpu", seed=1, train={"lr": 0.003}),
        make_learner("adjusted_replay", train={"continue_from": "learner.safetensors"}),
        Predictor.load("snapshot.safetensors", device="cpu"),
    ):
        actual = model.predict(images).probabilities
        np.testing.assert_allclose(actual, prediction.probabilities, atol=1e-5)


def test_learner_accepts_documented_image_and_label_types():
    learner = Learner(method="replay", methods={"replay": {"memory": 500}}, **PARAMS)
    images = make_images(EXPERIENCES[0], size=12)
    learner.observe(images, [0, 1] * 5)
    expected = learner.predict(images)
    assert expected.classes == ["0", "1"]
    for converted in (list(images), torch.from_numpy(images), list(map(Image.fromarray, images))):
        np.testing.assert_allclose(learner.predict(converted).probabilities, expected.probabilities)
    with pytest.raises(LifelaneError):
        learner.observe(images, [0])


def test_feature_replay_predicts_unfamiliarity():
    learner = make_learner("feature_replay", train={"prior": 0.5})
    images = make_images(EXPERIENCES[0])
    learner.observe(images, EXPERIENCES[0])
    learner.export("snapshot.safetensors")
    for model in (learner, Predictor.load("snapshot.safetensors", device="cpu")):
        prediction = model.predict(images)
        assert prediction.unfamiliarity.shape == (10,)
        assert prediction.unfamiliar.tolist() == (prediction.unfamiliarity > 1).tolist()


def test_learner_predicts_inside_experience():
    learner = make_learner("cwr_replay")
    with learner.experience(classes=["bus", "car"]):
        learner.observe(make_images(EXPERIENCES[0]), EXPERIENCES[0])
        assert predict_probabilities(learner).shape == (3, 2)


def test_from_params_finds_own_methods_outside_working_directory(tmp_path, monkeypatch):
    expected = train_experiences(
        make_learner("recent_replay", methods={"recent_replay": {"memory": 8}})
    )
    Path("other").mkdir()
    monkeypatch.chdir("other")
    actual = train_experiences(Learner.from_params(path=tmp_path / "params.yaml"))
    np.testing.assert_array_equal(predict_probabilities(actual), predict_probabilities(expected))


@pytest.mark.parametrize(
    ("method", "class_name", "expected_hooks"),
    [
        ("own_method", "OwnMethod", METHOD_HOOKS),
        ("nearest_mean", "NearestMean", FEATURE_METHOD_HOOKS),
        ("own_rehearsal", "OwnRehearsal", REHEARSAL_HOOKS),
        ("own_replay", "OwnReplay", REPLAY_HOOKS),
    ],
)
def test_every_overridden_hook_is_called(method, class_name, expected_hooks):
    predict_probabilities(train_experiences(make_learner(method, train={"prior": 0.5})))
    record_names = {name for name, _ in read_records()}
    uncalled_hooks = {hook for hook in expected_hooks if f"{class_name}.{hook}" not in record_names}
    assert not uncalled_hooks


@pytest.mark.parametrize(
    "method",
    ["recent_replay", "own_method", "nearest_mean", "own_rehearsal", "own_replay", "staged_replay"],
)
def test_persistent_attributes_survive_save_and_load(method):
    original = train_experiences(make_learner(method), EXPERIENCES[:1])
    original.save("learner.safetensors")
    resumed = Learner.load("learner.safetensors", device="cpu")
    expected, actual = (
        predict_probabilities(train_experiences(learner, EXPERIENCES[1:]))
        for learner in (original, resumed)
    )
    np.testing.assert_array_equal(actual, expected)


def test_method_receives_progress():
    train_experiences(make_learner("own_method"))
    assert read_recorded_values("new_classes") == [["bus", "car"], ["tram"]]
    assert read_recorded_values("progress") == [
        {
            "classes": [0, 1],
            "experience": 1,
            "earlier_classes": 0,
            "class_count": 2,
            "has_teacher": False,
        },
        {
            "classes": [1, 2],
            "experience": 2,
            "earlier_classes": 2,
            "class_count": 3,
            "has_teacher": True,
        },
    ]
    # Per experience: two epochs of two batches, then a phase of one batch.
    assert read_recorded_values("epoch") == [0, 0, 1, 1, 0] * 2


def test_loss_receives_batch_fields_and_teacher_outputs():
    train_experiences(make_learner("own_method"), EXPERIENCES[:1])
    _, replay_step, *_, last_step = read_recorded_values("step")
    assert replay_step == {
        "sample_count": 10,
        "per_class": [0.5, 0.5],
        "extras": {"is_fresh": [True] * 5 + [False] * 5, "age": [0] * 5 + [1] * 5},
        "teacher_logit_count": 0,
        "teacher_feature_count": 0,
    }
    # The last phase has `new_teacher=True`, and 4 fresh and 5 replayed samples.
    assert last_step["teacher_logit_count"] == 9 * 2
    assert last_step["teacher_feature_count"] > 0


def test_default_model_and_last_relu_configure_backbone():
    learner = make_learner("own_method", model=MODEL | {"backbone": "auto"})
    train_experiences(learner, EXPERIENCES[:1])
    assert set(read_recorded_values("backbone")) == {"resnet32"}
    (min_feature,) = read_recorded_values("min_feature")  # recorded by the phase's `afterwards`
    assert min_feature < 0


def test_needs_boundaries_requires_experience_block():
    learner = make_learner("staged_replay")
    with pytest.raises(LifelaneError, match="experience"):
        learner.observe(make_images(EXPERIENCES[0]), EXPERIENCES[0])
    train_experiences(learner)
    assert read_recorded_values("memory_size") == [4, 6]


def test_replay_stores_samples_in_after_batch():
    train_experiences(make_learner("own_replay", methods={"own_replay": {"memory": 12}}))
    assert read_recorded_values("memory_size") == [5, 10, 12, 12]


def test_rehearsal_applies_quota_and_least_quota():
    train_experiences(make_learner("own_rehearsal"))
    assert read_recorded_values("exemplar_counts") == [[5, 5], [4, 4, 4]]
    with pytest.raises(LifelaneError):
        train_experiences(
            make_learner("own_rehearsal", methods={"own_rehearsal": {"per_class": 2}})
        )


def test_rehearsal_computes_normalized_class_means():
    train_experiences(make_learner("class_mean_rehearsal"))
    assert read_recorded_values("mean_norms")[-1] == pytest.approx([1, 1, 1], abs=1e-5)


def test_load_accepts_changes_to_refitted_options_only():
    train_experiences(make_learner("nearest_mean")).save("learner.safetensors")
    options = {"nearest_mean": {"scale": 0.0}}
    learner = Learner.load("learner.safetensors", device="cpu", methods=options)
    np.testing.assert_allclose(predict_probabilities(learner), 1 / 3, atol=1e-6)
    with pytest.raises(LifelaneError, match="epsilon"):
        Learner.load("learner.safetensors", methods={"nearest_mean": {"epsilon": 0.1}})


def test_load_rejects_change_of_form():
    train_experiences(make_learner("two_forms")).save("learner.safetensors")
    with pytest.raises(LifelaneError):
        Learner.load("learner.safetensors", train={"epochs": 2})
