"""NumPy reference implementations and synthetic features, for tests of numerical results."""

import numpy as np
import torch
from scipy.special import log_softmax, softmax


def normalize_rows(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def compute_cross_entropy(logits, labels):
    return -np.mean([log_softmax(row)[label] for row, label in zip(logits, labels, strict=True)])


def compute_distillation(logits, teacher_logits):
    """Return the distillation loss at temperature 2, over the teacher's classes."""
    sample_losses = [
        -softmax(teacher_row / 2) @ log_softmax(row[: len(teacher_row)] / 2)
        for row, teacher_row in zip(logits, teacher_logits, strict=True)
    ]
    return np.mean(sample_losses)


def make_feature_clusters(class_counts, seed=0, width=64, center_std=0.25):
    """Return float16 features and labels, with one unit-variance Gaussian cluster per class."""
    labels = np.repeat(np.arange(len(class_counts)), class_counts)
    centers = np.random.default_rng(99).normal(size=(20, width)) * center_std
    noise = np.random.default_rng(seed).normal(size=(len(labels), width))
    return torch.tensor(centers[labels] + noise).half(), labels
