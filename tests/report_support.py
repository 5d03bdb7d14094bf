"""Shards and result files with prescribed predictions, and a parser for the report's HTML."""

import json
from dataclasses import asdict, dataclass, field
from functools import cache
from html.parser import HTMLParser
from pathlib import Path
from types import SimpleNamespace
from xml.etree.ElementTree import TreeBuilder
from zlib import crc32

import numpy as np
from dataset_factories import make_photo

from lifelane.common.files import write_file, write_json
from lifelane.common.tables import format_csv
from lifelane.curation.audit import AUDIT_HEADER
from lifelane.evaluation.check_result import CheckContext, ModelReference
from lifelane.evaluation.dataset import EvaluationSet
from lifelane.evaluation.metrics import LabeledPredictions, SnapshotScores
from lifelane.evaluation.records import format_records_csv
from lifelane.evaluation.summary import RunSummary
from lifelane.report.page import report
from lifelane.shards.format import FORMAT_VERSION, IMAGE_ENCODERS, Split, format_id, write_shard

SHARDS, RESULTS = Path("shards"), Path("results")
INCREMENT_NAMES = {1: "january", 2: "february", 3: "march"}
MODEL = ModelReference("c" * 64, "increment 3 (march)")
BASELINE = ModelReference("a" * 64, "increment 1 (january)", release=1)
RUN_PARAMS = {
    "method": "slda",
    "seed": 0,
    "model": {"backbone": "resnet18", "input_size": 64},
    "train": {"prior": 0.0, "lr": 0.01, "continue_from": ""},
}
FRAME_SIZE = (1280, 720)


@dataclass(frozen=True)
class Sample:
    """A sample, with the predictions of the model and of the baseline if it is evaluated."""

    label: str
    prediction: str = ""
    probability: float = 0.9
    baseline_prediction: str = ""
    increment: int = 1
    box: tuple = (600, 300, 30, 80)
    frame: str = ""  # by default `INDEX.jpg`
    attributes: dict = field(default_factory=dict)


def get_sample_id(index):
    return format_id(index + 1)


@cache
def _encode_photo(seed):
    return IMAGE_ENCODERS["jpg"](make_photo(seed, (16, 16)))


def _write_split(name, samples, classes, first_index):
    """Write `samples` with one group each, whose ids count from `first_index`."""
    labels, items = {label: index for index, label in enumerate(classes)}, []
    for index, sample in enumerate(samples, first_index):
        reference = SimpleNamespace(id=index + 1, group=index + 1, increment=sample.increment)
        reference.label, image = labels[sample.label], _encode_photo(index % 16)
        reference.read_image_bytes, reference.image_crc = image.__bytes__, crc32(image)
        frame = sample.frame or f"{index}.jpg"
        metadata = {"frame": frame, "box": sample.box, "frame_size": FRAME_SIZE}
        items.append((reference, sample.attributes | metadata))
    (SHARDS / name).mkdir(parents=True, exist_ok=True)
    entry = write_shard(SHARDS / name / "0.tar", items) | {"experience": int(name == "train")}
    header = {"format": FORMAT_VERSION, "classes": classes, "class_groups": [], "crop_size": 16}
    index = header | {"crop": "context", "synthetic": False, "shards": [entry]}
    write_json(SHARDS / name / "index.json", index, indent=None)
    return Split(SHARDS / name)


def _make_scores(evaluation_set, names, probabilities, classes):
    predicted = evaluation_set.register_classes(names)
    predictions = LabeledPredictions(evaluation_set.labels, predicted, np.array(probabilities))
    known_labels = evaluation_set.register_classes(classes)
    return SnapshotScores(np.arange(len(names)), predictions, known_labels, 100.0, None)


def write_results(samples, training_samples=(), untrained_classes=(), **context_fields):
    """Write the outputs of the crop, train and evaluate stages for the evaluation `samples`.

    The run has a baseline if they have a `baseline_prediction`.
    """
    names = {name for sample in samples for name in (sample.label, sample.prediction)}
    classes = sorted(names | {sample.label for sample in training_samples})
    trained_classes = [name for name in classes if name not in untrained_classes]
    training_samples = training_samples or list(map(Sample, trained_classes))
    train_split = _write_split("train", training_samples, classes, len(samples))
    manifest = {
        "increments": [{"number": key, "name": name} for key, name in INCREMENT_NAMES.items()],
        "experiences": [{"size": len(training_samples)}],
        "dropped": {},
    }
    write_json(SHARDS / "manifest.json", manifest)
    run_metadata = {"params": RUN_PARAMS, "rules": {}, "shards": train_split.fingerprint}
    write_json(RESULTS / "snapshots/run.json", run_metadata)
    write_json(RESULTS / "snapshots/training.json", [])

    evaluation_set = EvaluationSet(_write_split("val", samples, classes, 0))
    probabilities = [sample.probability for sample in samples]
    final, previous = (
        _make_scores(evaluation_set, names, probabilities, trained_classes) if all(names) else None
        for names in zip(*((s.prediction, s.baseline_prediction) for s in samples), strict=True)
    )
    summary = RunSummary(evaluation_set, {1: previous or final, 2: final}, previous, run_metadata)
    context = CheckContext(MODEL, trained_classes, previous and BASELINE, "", **context_fields)
    records, directory = summary.to_records(), RESULTS / "details"
    write_json(directory / "details.json", summary.to_details() | {"check": asdict(context)}, None)
    write_json(directory / "predictions.json", records, None)
    write_file(directory / "predictions.csv", format_records_csv(records))


def write_suspects(suggested_labels):
    """Write suspects.csv, given the suggested label by sample index, most suspect first."""
    rows = [
        [get_sample_id(index), "", "", "", "", "", "", name, "", rank / 100 - 1]
        for rank, (index, name) in enumerate(suggested_labels.items())
    ]
    write_file(RESULTS / "snapshots/suspects.csv", format_csv([AUDIT_HEADER.split(","), *rows]))


def write_sweep(table, **fields):
    """Write compare/report.json for a sweep on the current shards and parameters."""
    fingerprints = [Split(SHARDS / name).fingerprint for name in ("train", "val")]
    document = {"grid": "methods", "base": "slda", "shards": fingerprints, "params": RUN_PARAMS}
    write_json(RESULTS / "compare/report.json", document | {"table": table, "figures": []} | fields)


class Page(HTMLParser):
    """The elements of report.html as it is stored, before its script runs."""

    def __init__(self):
        super().__init__()
        self.source, self._builder = (RESULTS / "report.html").read_text(), TreeBuilder()
        self.feed(self.source)
        self.root = self._builder.close()
        self.galleries = json.loads(self.find_element("galleries").text)

    def handle_starttag(self, tag, attributes):
        self._builder.start(tag, dict(attributes))
        if tag in ("meta", "link", "img", "input"):
            self._builder.end(tag)

    def handle_endtag(self, tag):
        assert self._builder.end(tag).tag == tag

    def handle_data(self, data):
        self._builder.data(data)

    def find_element(self, element_id):
        return self.root.find(f".//*[@id='{element_id}']")

    def read_text(self, element_id):
        return _read_element_text(self.find_element(element_id))

    def read_rows(self, table_id):
        rows = self.find_element(table_id).findall("tbody/tr")
        return [list(map(_read_element_text, row)) for row in rows]

    def list_sections(self):
        return [section.get("id") for section in self.root.iter("section")]

    def list_card_names(self, gallery, key):
        return [self.galleries["names"][card[key]] for card in self.galleries[gallery]]


def _read_element_text(element):
    return " ".join("".join(element.itertext()).split())


def render_report():
    report({"scenario": {"kind": "increments"}}, SHARDS, RESULTS)
    return Page()
