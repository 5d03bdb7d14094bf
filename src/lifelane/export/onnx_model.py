"""`lifelane export`: convert a snapshot to a single ONNX file, and verify its outputs."""

import json
import logging
import warnings
from dataclasses import replace
from pathlib import Path

import onnx
import torch
from onnx.checker import MAXIMUM_PROTOBUF
from torch import Tensor, nn
from torch.nn import functional as F

from lifelane import __version__
from lifelane.common.errors import LifelaneError, summarize_error
from lifelane.common.files import write_file
from lifelane.export.onnx_cropping import prepend_cropping
from lifelane.export.onnx_quantization import quantize_model
from lifelane.export.onnx_verification import (
    CALIBRATION_SAMPLE_COUNT,
    COMPARED_SAMPLE_COUNT,
    ProjectCrops,
    compare_quantized_outputs,
    make_example_images,
    make_feed,
    measure_max_difference,
)
from lifelane.models.architecture import Architecture, Preprocessing
from lifelane.models.classifier import Classifier
from lifelane.models.snapshot import Snapshot
from lifelane.models.snapshot_directory import load_snapshot
from lifelane.shards.crops import Crops

TOLERANCE = 0.01  # absolute for probabilities, relative for OOD scores
OPSET_VERSION = 20  # the first with Gelu; OpenCV 5.1 crashes on its decomposition
TRACED_BATCH_SIZE = 2
MAX_WEIGHT_BYTES = MAXIMUM_PROTOBUF - 2**24  # the graph needs some of the file


class MatrixPreprocessing(Preprocessing):
    """Resizes bicubically by matrix products, since few runtimes have an antialiased Resize."""

    matrix: Tensor

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture, torch.device("cpu"))
        identity = torch.eye(architecture.crop_size)[None, None]
        size = (architecture.input_size, architecture.crop_size)
        matrix = F.interpolate(identity, size, mode="bicubic", antialias=True)[0, 0]
        self.register_buffer("matrix", matrix)

    def resize_images(self, images: Tensor) -> Tensor:
        # As the left operand, the matrix is not mistaken for a linear layer and quantized.
        return (self.matrix @ (self.matrix @ images).mT).mT


class ExportWrapper(nn.Module):
    """A classifier that omits the OOD score if it has none, since ONNX outputs cannot be None."""

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__()
        self.classifier = Classifier(snapshot, snapshot.backbone)
        architecture = snapshot.architecture
        if architecture.resize == "bicubic" and architecture.input_size != architecture.crop_size:
            self.classifier.preprocess = MatrixPreprocessing(architecture)
        self.output_names = ["probabilities"]
        if self.classifier.ood_detector:
            self.output_names.append("unfamiliarity")

    def forward(self, images: Tensor, geometry: Tensor | None = None) -> tuple[Tensor, ...]:
        return tuple(self.classifier(images, geometry)[: len(self.output_names)])


def export_onnx(model_path: Path, output_path: Path, int8: bool = False) -> str:
    """Write the snapshot at `model_path` to `output_path` as an ONNX model.

    Args:
        model_path: A snapshot, or a directory of snapshots.
        output_path: The file to write.
        int8: Whether to quantize the model, using the crops of the working directory's project.

    Returns:
        A sentence with the result of the verification.

    Raises:
        LifelaneError: If the conversion or the verification fails.
    """
    if output_path.suffix.lower() != ".onnx":
        raise LifelaneError(f"{output_path} does not end in .onnx. Add that extension.")
    if output_path.resolve() == model_path.resolve():
        raise LifelaneError(f"{output_path} is the input of --model. Choose another output path.")
    snapshot = replace(load_snapshot(model_path, torch.device("cpu")), precision="float32")
    architecture = snapshot.architecture
    _validate_size(model_path, snapshot)
    if int8:  # before the conversion, so that missing shards are reported at once
        calibration = ProjectCrops.load(architecture, ("train",), CALIBRATION_SAMPLE_COUNT)
        crops = ProjectCrops.load(architecture, ("val", "test", "train"), COMPARED_SAMPLE_COUNT)

    classifier = _convert_to_onnx(ExportWrapper(snapshot).eval().requires_grad_(False))
    model = _complete_model(classifier, snapshot)
    summary = _verify_conversion(model_path, model, snapshot)
    if int8:
        original = crops.compute_outputs(classifier)
        quantize_model(classifier, calibration.batches)
        quantized = crops.compute_outputs(classifier)
        summary = compare_quantized_outputs(
            model_path, crops, snapshot.classes, original, quantized
        )
        model = _complete_model(classifier, snapshot)
    write_file(output_path, model.SerializeToString())
    return summary


def _validate_size(model_path: Path, snapshot: Snapshot) -> None:
    tensors = [*snapshot.backbone.state_dict().values(), *(snapshot.familiarity or ())]
    tensors += [snapshot.weight, snapshot.projection]
    size = sum(torch.float32.itemsize * tensor.numel() for tensor in tensors if tensor is not None)
    if size > MAX_WEIGHT_BYTES:
        raise LifelaneError(
            f"{model_path} has {size / 2**30:.1f} GiB of float32 weights, but an ONNX file is "
            "limited to 2 GiB. Serve it with `lifelane.Predictor`, or choose a smaller "
            "model.backbone."
        )


def _convert_to_onnx(module: ExportWrapper) -> onnx.ModelProto:
    """Return a model whose inputs are those of `make_feed`."""
    architecture = module.classifier.architecture
    images = make_example_images(TRACED_BATCH_SIZE, architecture.crop_size, architecture.crop_size)
    feed = make_feed(Crops.from_pixels(torch.from_numpy(images)), architecture.crop)
    batch_axis = "rows" if architecture.crop == "context" else "N"  # see `build_cropping_model`
    for logger_name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(logger_name).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                module,
                tuple(map(torch.from_numpy, feed.values())),
                input_names=list(feed),
                output_names=module.output_names,
                dynamic_shapes=tuple({0: batch_axis} for _ in feed),
                opset_version=OPSET_VERSION,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise LifelaneError(
            f"backbone {architecture.backbone} cannot be converted to ONNX "
            f"({summarize_error(error.__cause__ or error)}). Choose another model.backbone."
        ) from None
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # contains stack traces with local paths
    return program.model_proto


def _complete_model(model: onnx.ModelProto, snapshot: Snapshot) -> onnx.ModelProto:
    """Return `model` with its metadata and, for `context` crops, the cropping."""
    if snapshot.architecture.crop == "context":
        model = prepend_cropping(model, snapshot.architecture.crop_size)
    metadata = {"classes": snapshot.classes, "bit_depth": snapshot.architecture.bit_depth}
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
    model.producer_name, model.producer_version = "lifelane", __version__
    return model


def _verify_conversion(model_path: Path, model: onnx.ModelProto, snapshot: Snapshot) -> str:
    max_difference = measure_max_difference(model, Classifier(snapshot))
    if not max_difference <= TOLERANCE:  # also true for NaN
        raise LifelaneError(
            f"{model_path}: the ONNX outputs differ from the snapshot's by {max_difference:.3g} "
            f"(tolerance {TOLERANCE}), so no file was written. Serve this model with "
            "`lifelane.Predictor`, or choose another model.backbone."
        )
    return f"Its outputs differ from the snapshot's in float32 by at most {max_difference:.0e}."
