# onnxscript's functions are a language of their own, whose annotations are not Python types.
# mypy: ignore-errors
# ruff: noqa: F821, UP037
"""The `context` crop rule of `shards/context.py` as an ONNX graph.

Pillow's resampling is two matrix products, one per axis. RoiAlign first copies each box's region
into a patch of fixed size, so that their cost does not depend on the size of the frame. A region
that fits into the patch gives Pillow's pixels; a larger one is averaged down, as by `reducing_gap`.

onnxscript translates the decorated functions to ONNX. Their pairs of values are (x, y).
"""

import numpy as np
import onnx
from onnx import compose, helper
from onnxscript import BOOL, FLOAT, INT64, UINT8, optimizer, script
from onnxscript import opset20 as op

from lifelane.shards.context import FILL_COLOR, REFERENCE_SIZE, WINDOW_MARGIN, WINDOW_SCALE

PREFIX = "crop/"  # of all names in the graph except its inputs
PATCH_SCALE = 3  # the side of a patch, relative to the crop's
MIN_PATCH_SIZE = 256
MAX_COORDINATE = 1e9
CEILING_TOLERANCE = 2e-5  # an integer must not be rounded up because of a float32 error
FILL_PLANES = np.array(FILL_COLOR, np.float32).reshape(3, 1, 1)
NAN = np.array(np.nan, np.float32)

Floats = FLOAT[...]  # of any shape
Mask = BOOL[...]


@script()
def _reduce_all_columns(mask: Mask) -> Mask:
    return op.ReduceMin(op.Cast(mask, to=FLOAT.dtype), [1]) > 0.0


@script()
def _clip_boxes(boxes: Floats, frame_size: Floats) -> tuple[Floats, Floats, Mask]:
    """Return the corners and sides of `clip_to_size`, and which boxes are finite and not empty."""
    corners, sides = op.Split(op.Round(boxes), axis=1, num_outputs=2)
    starts = op.Relu(corners)
    sides = op.Min(corners + sides, frame_size) - starts
    is_valid = op.And(
        _reduce_all_columns(sides > 0.0), _reduce_all_columns(op.Abs(boxes) < MAX_COORDINATE)
    )
    return op.Where(is_valid, starts, 0.0), op.Where(is_valid, sides, 1.0), is_valid


@script()
def _compute_geometry(sides: Floats, frame_size: Floats, is_whole: Mask) -> tuple[Floats, Floats]:
    """Return the rows of `compute_box_geometry`, and the sides of the windows."""
    mean_sides = op.Sqrt(sides * op.ReduceMax(sides, [1]))
    windows = op.Where(is_whole, mean_sides, WINDOW_SCALE * mean_sides + WINDOW_MARGIN)
    widths, heights = op.Split(sides, axis=1, num_outputs=2)
    sizes = op.Sqrt(op.ReduceProd(sides / frame_size, [1]))
    log_sizes = op.Where(is_whole, 0.0, op.Log(sizes / REFERENCE_SIZE))
    return op.Concat(sides / windows, op.Log(widths / heights), log_sizes, axis=1), windows


@script()
def _compute_filter_weights(
    targets: Floats, sources: Floats, radii: Floats, is_inside: Mask, is_whole: Mask
) -> Floats:
    """Return triangle filters (N, 2, targets, sources), with 0 for sources outside the frame.

    Those count as the fill color around a box, and are ignored around a whole image.
    """
    distances = op.Abs(op.Unsqueeze(targets, [3]) - op.Unsqueeze(sources, [2]))
    weights = op.Relu(op.Unsqueeze(radii, [3]) - distances)
    inner_weights = weights * op.Cast(op.Unsqueeze(is_inside, [2]), to=FLOAT.dtype)
    inner_sums, sums = op.ReduceSum(inner_weights, [3]), op.ReduceSum(weights, [3])
    return inner_weights / op.Max(op.Where(op.Unsqueeze(is_whole, [2, 3]), inner_sums, sums), 1e-6)


def build_cropping_model(crop_size: int) -> onnx.ModelProto:
    """Return a model from `frame` and `boxes` to `images`, `geometry` and their validity.

    The validity, as a vector and as a column, is NaN for a box that `predict` would reject, and
    otherwise 1. Without boxes the other outputs have a dummy row: runtimes fail on an empty batch.
    """
    patch_size = max(PATCH_SCALE * crop_size, MIN_PATCH_SIZE)
    crop_centers = np.arange(crop_size, dtype=np.float32) + 0.5
    patch_centers = np.arange(patch_size, dtype=np.float32) + 0.5

    @script()
    def crop_boxes(
        frame: UINT8["H", "W", 3], boxes: FLOAT["N", 4]
    ) -> tuple[UINT8["rows", crop_size, crop_size, 3], FLOAT["rows", 4], FLOAT["N"], FLOAT["N", 1]]:
        frame_size = op.Cast(op.Gather(op.Shape(frame), [1, 0]), to=FLOAT.dtype)
        box_count = op.Shape(boxes, end=1)
        row_count = op.Max(box_count, 1)
        rows = op.Slice(op.Pad(boxes, [0, 0, 1, 0]), [0], row_count, [0])
        starts, sides, is_valid = _clip_boxes(rows, frame_size)
        validity_column = op.Slice(op.Where(is_valid, 1.0, NAN), [0], box_count, [0])
        validity = op.Squeeze(validity_column, [1])
        is_whole = _reduce_all_columns(sides >= frame_size)
        geometry, windows = _compute_geometry(sides, frame_size, is_whole)

        # A whole image fills a whole number of the crop's pixels, and the others are padding.
        filled = op.Ceil(sides / windows * crop_size - CEILING_TOLERANCE)
        padding = op.Where(is_whole, op.Floor((crop_size - filled) / 2.0), 0.0)
        windows = op.Where(is_whole, sides, windows)
        steps = windows / op.Where(is_whole, filled, crop_size)
        radii = op.Max(steps, 1.0)

        # A region includes the filter's support. Positions are relative to its origin.
        centers = starts + sides / 2.0
        origins = op.Where(is_whole, 0.0, op.Floor(centers - windows / 2.0 - radii))
        extents = op.Where(is_whole, sides, windows + 2.0 * radii + 1.0)
        extents = op.Max(extents, patch_size)
        offsets = (crop_centers - op.Unsqueeze(padding, [2])) * op.Unsqueeze(steps, [2])
        targets = op.Unsqueeze(centers - origins - windows / 2.0, [2]) + offsets
        sources = op.Unsqueeze(extents / patch_size, [2]) * patch_centers
        positions = op.Unsqueeze(origins, [2]) + sources
        is_inside = op.And(positions > 0.0, positions < op.Unsqueeze(frame_size, [1]))
        weights = _compute_filter_weights(
            targets, sources, op.Unsqueeze(radii, [2]), is_inside, is_whole
        )
        is_filled = op.And(offsets > 0.0, offsets < op.Unsqueeze(windows, [2]))
        weights = weights * op.Cast(op.Unsqueeze(is_filled, [3]), to=FLOAT.dtype)
        x_weights, y_weights = op.Split(weights, axis=1, num_outputs=2)

        planes = op.Cast(op.Transpose(frame, perm=[2, 0, 1]), to=FLOAT.dtype) - FILL_PLANES
        patches = op.RoiAlign(
            op.Unsqueeze(planes, [0]),
            op.Concat(origins, origins + extents, axis=1),
            op.Expand(op.Cast(0, to=INT64.dtype), row_count),
            output_height=patch_size,
            output_width=patch_size,
        )
        # Pillow rounds after each pass.
        columns = op.Floor(patches @ op.Transpose(x_weights, perm=[0, 1, 3, 2]) + 0.5)
        pixels = op.Floor(y_weights @ columns + 0.5) + FILL_PLANES
        images = op.Transpose(op.Cast(pixels, to=UINT8.dtype), perm=[0, 2, 3, 1])
        return images, geometry, validity, validity_column

    model = optimizer.optimize(crop_boxes.to_model_proto())  # inlines the functions
    del model.opset_import[:]
    model.opset_import.append(helper.make_opsetid("", op.version))
    return compose.add_prefix(model, PREFIX, rename_inputs=False)


def prepend_cropping(classifier: onnx.ModelProto, crop_size: int) -> onnx.ModelProto:
    """Return `classifier` with the inputs `frame` and `boxes` instead of its own."""
    cropping = build_cropping_model(crop_size)
    cropping.ir_version = classifier.ir_version
    connections = [(PREFIX + value.name, value.name) for value in classifier.graph.input]
    output_names = [value.name for value in classifier.graph.output]
    model = compose.merge_models(cropping, classifier, connections)
    graph = model.graph
    del graph.output[: -len(output_names)]
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [f"{name}_rows" if name in output_names else name for name in names]
    for output in graph.output:
        dimensions = output.type.tensor_type.shape.dim
        dimensions[0].dim_param = "N"
        # Without boxes, broadcasting against the empty factors removes the dummy row.
        factors = PREFIX + ("validity" if len(dimensions) == 1 else "validity_column")
        graph.node.append(helper.make_node("Mul", [f"{output.name}_rows", factors], [output.name]))
    return model
