"""The training stream and validation set of the SSLAD 2021 Track 3A challenge."""

import re
from datetime import datetime
from functools import cache

from lifelane.common.errors import LifelaneError
from lifelane.data.scenarios import Experience
from lifelane.formats.annotations import AnnotatedDataset, Annotation
from lifelane.shards.images import Frame

# The (date, period) of each experience.
STREAM_RECORDINGS = (
    ("20191111", "Daytime"),
    ("20191111", "Night"),
    ("20191117", "Daytime"),
    ("20191117", "Night"),
    ("20191120", "Daytime"),
    ("20191121", "Night"),
)
DATES_EXCLUDED_FROM_VALIDATION = ("20191111", "20191117", "20191120")
CYCLIST_INDEX, TRICYCLE_INDEX = 1, 5  # category ids 2 and 6
VALIDATION_CYCLIST_TIMESTAMPS = (("20181015", "152030"), ("20181015", "160000"))
UNUSED_REASON = "sample in neither the challenge's stream nor its validation set"

# Typos in the published annotations.
DATE_CORRECTIONS = {"201810152": "20181015", "50181015": "20181015"}
TIME_CORRECTIONS = {
    "145960": "150000",
    "102360": "102400",
    "1221831": "122131",
    "1420214": "142021",
    "1111523": "111152",
    "10:00": "100000",
    "12:00": "120000",
    "13:00": "130000",
}


def _parse_date(frame: Frame) -> str:
    """Return the frame's date as YYYYMMDD, or as written if it has no recognized format."""
    text = frame.attributes.get("date", "").replace(" ", "")
    if match := re.fullmatch(r"(\d{4})\D(\d\d?)\D(\d\d?)", text):
        return "{}{:0>2}{:0>2}".format(*match.groups())
    return DATE_CORRECTIONS.get(text, text)


def _parse_time(frame: Frame) -> str | None:
    """Return the frame's time as HHMMSS, or None if it is invalid."""
    text = frame.attributes.get("time", "").replace(" ", "")
    text = TIME_CORRECTIONS.get(text, text)
    try:
        return datetime.strptime(text, "%H:%M:%S" if ":" in text else "%H%M%S").strftime("%H%M%S")
    except ValueError:
        return None


def _parse_recording(frame: Frame) -> tuple[str, str]:
    """Return the frame's (date, period)."""
    date, period = _parse_date(frame), frame.attributes.get("period", "").capitalize()
    if not date.isdigit():
        raise LifelaneError(
            f"instance_val.json: {frame.name} has the invalid date {date!r}. Use YYYY-MM-DD."
        )
    if date in dict(STREAM_RECORDINGS) and period not in ("Daytime", "Night"):
        raise LifelaneError(
            f"instance_val.json: {frame.name} has the invalid period {period!r}. "
            "Use Daytime or Night."
        )
    return date, period


def _make_stream_sort_key(frame: Frame) -> tuple[str, ...]:
    time = _parse_time(frame)
    if time is None or "file_name_old" not in frame.attributes:
        raise LifelaneError(
            f"instance_val.json: {frame.name} (time {frame.attributes.get('time')!r}) cannot be "
            "ordered in the stream. It requires a time as HH:MM:SS and a file_name_old."
        )
    base_name = re.split(r"[/\\]", frame.attributes["file_name_old"])[-1]
    return time, *re.findall(r"\d+", base_name)[:2]  # compared as strings, as in the challenge


def extract_challenge_stream(dataset: AnnotatedDataset) -> list[Experience]:
    """Return the challenge's experiences, and replace the val split with its validation set.

    The experiences come from the val split. The validation set consists of that split's other
    dates, plus the tricycles and some cyclists of the train split.
    """
    get_recording, get_sort_key = cache(_parse_recording), cache(_make_stream_sort_key)
    get_time = cache(_parse_time)
    stream: dict[tuple[str, str], list[Annotation]] = {key: [] for key in STREAM_RECORDINGS}
    remaining: list[Annotation] = []
    for annotation in dataset.splits["val"]:
        stream.get(get_recording(annotation.frame), remaining).append(annotation)

    def has_validation_date(annotation: Annotation) -> bool:
        date, _ = get_recording(annotation.frame)
        return date not in DATES_EXCLUDED_FROM_VALIDATION

    def is_rare_class_supplement(annotation: Annotation) -> bool:
        class_index = dataset.classes.index(annotation.label)
        if class_index == CYCLIST_INDEX:
            timestamp = (_parse_date(annotation.frame), get_time(annotation.frame))
            return timestamp in VALIDATION_CYCLIST_TIMESTAMPS
        return class_index == TRICYCLE_INDEX

    dataset.splits["val"] = [
        *dataset.filter_annotations(remaining, has_validation_date, UNUSED_REASON),
        *dataset.filter_annotations(
            dataset.splits["train"], is_rare_class_supplement, UNUSED_REASON
        ),
    ]
    for annotations in stream.values():
        annotations.sort(key=lambda annotation: get_sort_key(annotation.frame))
    return [Experience(" ".join(key), annotations) for key, annotations in stream.items()]
