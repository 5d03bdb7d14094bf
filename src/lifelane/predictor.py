"""The public inference API."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import numpy as np

from lifelane.accel.device import select_device
from lifelane.models.classifier import Classifier, run_classifier
from lifelane.models.ood import OOD_THRESHOLD
from lifelane.models.snapshot_directory import load_snapshot
from lifelane.shards.crops import Boxes, Images, convert_to_crops


@dataclass(frozen=True)
class Prediction:
    """The predictions for a batch of N images.

    Attributes:
        classes: The class names, in the order of the columns of `probabilities`.
        probabilities: An array of shape (N, len(classes)) whose rows sum to 1.
        unfamiliarity: N out-of-distribution (OOD) scores, or None if the method provides none.
    """

    classes: list[str]
    probabilities: np.ndarray
    unfamiliarity: np.ndarray | None = None

    @property
    def labels(self) -> list[str]:
        """The name of the most probable class of each image."""
        return [self.classes[index] for index in self.probabilities.argmax(1)]

    @property
    def unfamiliar(self) -> np.ndarray | None:
        """Whether each image's OOD score exceeds 1, or None if there are no scores."""
        return None if self.unfamiliarity is None else self.unfamiliarity > OOD_THRESHOLD


class Predictor:
    """Classifies images with a trained model. Create one with `Predictor.load`."""

    def __init__(self, classifier: Classifier) -> None:
        self._classifier = classifier

    @classmethod
    def load(
        cls, path: str | PathLike[str] = "results/snapshots", device: str = "auto"
    ) -> Predictor:
        """Load a snapshot written by the train stage or by `Learner.export`.

        Args:
            path: A snapshot file, or a run's snapshot directory to load its last snapshot.
            device: "auto", "cpu" or "cuda".

        Returns:
            A predictor on `device`.

        Raises:
            LifelaneError: If the snapshot is missing or corrupt, or `device` is unavailable.
        """
        return cls(Classifier(load_snapshot(Path(path), select_device(device))))

    @property
    def classes(self) -> list[str]:
        """The class names, in the order of the columns of `Prediction.probabilities`."""
        return list(self._classifier.classes)

    def predict(self, images: Images, boxes: Boxes | None = None) -> Prediction:
        """Classify a batch of images, or the boxes of one frame.

        Args:
            images: PIL images or uint8 RGB arrays of any size, or one array or tensor of shape
                (N, H, W, 3).
            boxes: N rows of (x, y, width, height) in pixels. `images` is then their one frame.

        Returns:
            The class probabilities of each image, and its OOD score if the method provides one.

        Raises:
            LifelaneError: If an image is not uint8 RGB, a box is outside the frame, or
                the model predicts NaN.
        """
        classifier = self._classifier
        rule, bit_depth = classifier.architecture.crop, classifier.architecture.bit_depth
        crops = convert_to_crops(images, boxes, classifier.crop_size, rule, bit_depth)
        probabilities, ood_scores = run_classifier(classifier, crops.split(classifier.batch_size))
        unfamiliarity = None if ood_scores is None else ood_scores.cpu().numpy()
        return Prediction(self.classes, probabilities.cpu().numpy(), unfamiliarity)
