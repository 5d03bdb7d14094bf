"""Converting the shapes of any format to annotations, by the same rules."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import chain

from lifelane.formats.annotations import REASON_NO_BOX, AnnotatedDataset, Annotation
from lifelane.formats.boxes import (
    BoxConvention,
    Coordinates,
    clip_box,
    compute_bounds,
    compute_rotated_bounds,
    validate_box_convention,
)
from lifelane.shards.images import (
    AXIS_SWAPPING_ORIENTATIONS,
    Frame,
    InvalidImageError,
    read_size_and_orientation,
)

MAX_SIZE_ERROR = 2  # some tools declare the last pixel's index as the width and the height


@dataclass(slots=True)
class Shape:
    """An object as its annotation file states it.

    Attributes:
        frame: The image.
        label: The class name.
        id: The value of `Annotation.id`.
        box: The bounding box, neither rounded nor clipped. None if the shape has no extent.
        stated_values: The file's four numbers if they give `box` directly, for validation.
        group: Shapes of one frame with the same label and a `group` are parts of one object.
    """

    frame: Frame
    label: str
    id: object
    box: Coordinates | None = None
    stated_values: Coordinates | None = None
    group: Hashable = None
    is_crowd: bool = False
    is_occluded: bool = False
    score: float | None = None

    def set_box(self, values: Coordinates, convention: BoxConvention, degrees: float = 0) -> None:
        """Set the box from its four `values` and its rotation about the center."""
        self.box = convention.convert_box(values)
        if degrees:
            self.box = compute_rotated_bounds(self.box, degrees)
        else:
            self.stated_values = values


def _reconcile_sizes(frames: Iterable[Frame]) -> None:
    """Compare the declared sizes with the images, and set one EXIF convention for `frames`.

    Most tools apply the EXIF orientation. A swapped size identifies those that do not, and decides
    for the frames whose size cannot tell, such as those rotated by 180 degrees.
    """
    votes: Counter[bool] = Counter()
    undecided_frames = []
    for frame in frames:
        try:
            size, orientation = read_size_and_orientation(frame)
        except InvalidImageError:  # cropping reports all such images together
            continue
        declared_size = frame.size
        candidates = [size, size[::-1]] if orientation in AXIS_SWAPPING_ORIENTATIONS else [size]
        closest_size = min(candidates, key=partial(math.dist, declared_size or size))
        if math.dist(closest_size, declared_size or size) < MAX_SIZE_ERROR:
            frame.size = closest_size
        if declared_size and len(set(candidates)) > 1:
            frame.ignores_orientation = closest_size != size
            votes[frame.ignores_orientation] += 1
        elif orientation != 1:
            undecided_frames.append((frame, frame.size if declared_size else candidates[-1]))
    if votes[True] > votes[False]:
        for frame, stored_size in undecided_frames:
            frame.ignores_orientation, frame.size = True, stored_size


def _merge_parts(shapes: Iterable[Shape]) -> list[Shape]:
    """Return `shapes` with each group replaced by its first shape, enlarged to cover the others."""
    merged_shapes = []
    first_parts: dict[Hashable, Shape] = {}
    for shape in shapes:
        first = shape
        if shape.group is not None and shape.box:
            first = first_parts.setdefault((shape.frame, shape.label, shape.group), shape)
        if first is shape:
            merged_shapes.append(shape)
        elif first.box and shape.box:
            corners = [(x, y, x + w, y + h) for x, y, w, h in (first.box, shape.box)]
            first.box = compute_bounds(corners[0] + corners[1])
    return merged_shapes


def add_shapes(
    dataset: AnnotatedDataset,
    shapes_by_split: dict[str, list[Shape]],
    convention: BoxConvention,
    source: object,
    has_declared_sizes: bool = True,
) -> None:
    """Validate the shapes of one `source` together, and append them to `dataset`.

    Args:
        dataset: The dataset to extend. Shapes without a box are rejected in it.
        shapes_by_split: The shapes.
        convention: The meaning of their `stated_values`.
        source: The annotation file or directory, for error messages.
        has_declared_sizes: False if the frames' sizes were read from their images.
    """
    if has_declared_sizes:
        all_shapes = chain.from_iterable(shapes_by_split.values())
        _reconcile_sizes(dict.fromkeys(shape.frame for shape in all_shapes))
    stated_boxes = [
        (shape.stated_values, shape.frame)
        for shapes in shapes_by_split.values()
        for shape in shapes
        if shape.stated_values and shape.frame.size
    ]
    validate_box_convention(stated_boxes, convention, source)
    for split, shapes in shapes_by_split.items():
        for shape in _merge_parts(shapes):
            box = clip_box(shape.box, shape.frame.size) if shape.box else None
            annotation = Annotation(
                shape.frame, shape.label, box, shape.id, shape.is_crowd, shape.is_occluded
            )
            annotation.score = shape.score
            if box:
                dataset.splits[split].append(annotation)
            else:
                dataset.reject_annotation(split, annotation, REASON_NO_BOX)


def add_image_labels(dataset: AnnotatedDataset, shapes_by_split: dict[str, list[Shape]]) -> None:
    """Append a whole-image annotation to `dataset` for each shape."""
    for split, shapes in shapes_by_split.items():
        for shape in shapes:
            shape.frame.size = None  # without boxes, it does not matter if the image was resized
            dataset.splits[split].append(Annotation(shape.frame, shape.label, id=shape.id))


def add_shapes_or_tags(
    dataset: AnnotatedDataset,
    shapes: dict[str, list[Shape]],
    tags: dict[str, list[Shape]],
    source: object,
) -> None:
    """Append a drawing tool's `shapes`, or its image `tags` if there are no shapes.

    Next to shapes, a tag describes the scene, so it becomes the frame attribute `tag`.
    """
    if not any(shapes.values()):
        add_image_labels(dataset, tags)
        return
    add_shapes(dataset, shapes, BoxConvention.CORNERS, source)
    all_tags = [tag for split_tags in tags.values() for tag in split_tags]
    for tag in sorted(all_tags, key=lambda tag: tag.label):
        attributes = tag.frame.attributes
        attributes["tag"] = f"{attributes['tag']}+{tag.label}" if "tag" in attributes else tag.label
    if all_tags:
        dataset.notes.append(
            f"{source}: the shapes are the samples, and the {len(all_tags):,} image tags, such as "
            f"{all_tags[0].label!r}, are the frame attribute `tag`."
        )
