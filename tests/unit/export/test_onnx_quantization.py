"""Quantized graphs approximate the original, and a harmful quantization is rejected."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from lifelane import LifelaneError
from lifelane.accel.cpu.onnx_graph import create_session
from lifelane.export.onnx_quantization import quantize_model
from lifelane.export.onnx_verification import ProjectCrops, compare_quantized_outputs


def quantize_layer(operator, inputs, weights):
    """Return the quantized model of one layer, and its output for `inputs`."""
    shape = ",".join("?" * inputs.ndim)
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": 18]>
        layer (float[{shape}] x) => (float[{shape}] y) <float[{shape}] hidden> {{
            hidden = Identity(x)
            y = {operator}(hidden, weights)
        }}"""
    )
    model.graph.initializer.append(numpy_helper.from_array(weights.astype(np.float32), "weights"))
    feed = {"x": inputs.astype(np.float32)}
    quantize_model(model, [feed])
    return model, create_session(model).run(None, feed)[0]


def get_largest_initializer(model):
    return max(map(numpy_helper.to_array, model.graph.initializer), key=np.size)


def test_outlier_channels_and_tokens_do_not_reduce_precision_of_others():
    rng = np.random.default_rng(0)
    inputs, weights = rng.normal(size=(4, 9, 64)), rng.normal(size=(64, 32))
    inputs[..., 3] *= 200
    weights[3] /= 200
    inputs[0, 0] /= 1000
    inputs[1, 1], weights[:, 5] = 0, 0
    model, output = quantize_layer("MatMul", inputs, weights)
    expected = inputs @ weights
    errors = np.linalg.norm(output - expected, axis=2)
    assert (errors <= 0.03 * np.linalg.norm(expected, axis=2)).all()
    assert get_largest_initializer(model).dtype == np.int8


def test_extreme_products_do_not_saturate_without_vnni():
    weights = np.ones((64, 32)) * np.resize([1, -1], 32)
    model, output = quantize_layer("MatMul", np.ones((1, 2, 64)), weights)
    assert 2 * 255 * np.abs(get_largest_initializer(model).astype(int)).max() < 2**15
    assert output[0, 0] == pytest.approx(weights.sum(0), rel=1e-5)


def test_convolution_stores_int8_weights():
    rng = np.random.default_rng(0)
    inputs, weights = rng.normal(size=(2, 16, 3, 3)), rng.normal(size=(8, 16, 3, 3))
    weights[0] *= 1000
    model, output = quantize_layer("Conv", inputs, weights)
    expected = np.einsum("nchw,ochw->no", inputs, weights)
    assert output[:, 1:, 0, 0] == pytest.approx(expected[:, 1:], abs=0.3)
    assert get_largest_initializer(model).dtype == np.int8


def test_matrix_of_head_stores_int16_weights():
    rng = np.random.default_rng(0)
    inputs, weights = rng.normal(size=(5, 40)), np.triu(rng.normal(size=(40, 40)))
    model, output = quantize_layer("MatMul", inputs, weights)
    assert output == pytest.approx(inputs @ weights, abs=1e-3)
    assert get_largest_initializer(model).dtype == np.int16


def compare_outputs(flipped_count=0, confidence=0.51, ood_score=1.0):
    """Compare with a model that is 51% sure of the correct class of 200 crops."""
    crops = ProjectCrops("val", [], np.array(["b"] * 200))
    original = [np.tile([0.49, 0.51], (200, 1)), np.ones(200)]
    probabilities = np.tile([1 - confidence, confidence], (200, 1))
    probabilities[:flipped_count] = (0.51, 0.49)
    quantized = [probabilities, np.full(200, ood_score)]
    return compare_quantized_outputs(Path("model"), crops, ["a", "b"], original, quantized)


def test_small_changes_are_summarized():
    assert compare_outputs(flipped_count=4) == (
        "On 200 val crops, int8 and float32 predict the same class for 98.0%; "
        "their accuracies are 98.0% and 100.0%."
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"flipped_count": 10}, "reduces the accuracy by 0.050"),
        ({"confidence": 0.61}, "shifts the probabilities by 0.100"),
        ({"ood_score": 1.2}, "shifts the OOD scores by 0.200"),
        ({"ood_score": np.nan}, "shifts the OOD scores by nan"),
    ],
)
def test_large_changes_are_rejected(changes, message):
    with pytest.raises(LifelaneError, match=message):
        compare_outputs(**changes)
