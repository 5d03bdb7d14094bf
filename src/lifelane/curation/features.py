"""The backbone whose features the audit and the selection use, and the extraction of those."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from lifelane.accel.device import translate_torch_errors
from lifelane.common.config import Params, RuntimeParams, section
from lifelane.common.progress import show_progress
from lifelane.common.project import PARAMS_FILE
from lifelane.learn.config import ResolvedConfig
from lifelane.learn.learner_state import LearnerState
from lifelane.methods.registry import METHODS
from lifelane.models.checksums import hash_weights
from lifelane.models.extractors import open_extractor_factory
from lifelane.models.features import FeatureExtractor, LocalFeatureExtractor
from lifelane.models.params import ModelParams
from lifelane.models.snapshot import Snapshot
from lifelane.shards.crops import Crops
from lifelane.shards.format import SampleReference, Split
from lifelane.shards.params import CropRule
from lifelane.shards.samples import Samples


def create_untrained_snapshot(
    model: ModelParams, crop: CropRule, crop_size: int, device: str
) -> Snapshot:
    """Return the frozen backbone that `feature_replay` would start from, without a head."""
    params = {"method": "feature_replay", "device": device, "data": {"crop": crop}}
    model_params = model.model_dump() | {"adapt_samples": 0}
    config = ResolvedConfig.from_params(params | {"model": model_params}, METHODS)
    network = LearnerState.create(config, crop_size).trainer.network
    return freeze_snapshot(Snapshot.from_network(network))


def freeze_snapshot(snapshot: Snapshot) -> Snapshot:
    """Return `snapshot` with the backbone's plain features, which can be cached."""
    checksum = snapshot.frozen_sha256 or hash_weights(snapshot.backbone)
    return replace(snapshot, frozen_sha256=checksum, mirror=False, unit_length=False)


@contextmanager
def open_extractor(params: Params, snapshot: Snapshot, device: str) -> Iterator[FeatureExtractor]:
    """Yield an extractor that uses the project's feature cache, if `snapshot` allows it."""
    is_cacheable = snapshot.frozen_sha256 and not (snapshot.mirror or snapshot.unit_length)
    runtime = section(params, "runtime", RuntimeParams)
    with translate_torch_errors(), open_extractor_factory(runtime, device) as create_extractor:
        use_cache = is_cacheable and PARAMS_FILE.is_file()
        yield create_extractor(snapshot) if use_cache else LocalFeatureExtractor(snapshot)


def extract_features(
    extractor: FeatureExtractor, batches: Iterable[Crops], row_count: int, description: str
) -> Tensor:
    """Return float16 features (row_count, width) on the CPU, and show the progress."""
    features, start = torch.empty(0, 0, dtype=torch.float16), 0
    with show_progress(description) as on_progress:
        for batch_features in map(extractor, batches):
            if start == 0:  # concatenating the batches would double the peak memory
                features = features.new_empty(row_count, batch_features.shape[1])
            features[start : start + len(batch_features)] = batch_features
            start += len(batch_features)
            on_progress(start / row_count)
    return features


def extract_sample_features(
    extractor: FeatureExtractor, references: Sequence[SampleReference], split: Split
) -> Tensor:
    """Return the result of `extract_features` for stored samples with the crops of `split`."""
    samples = Samples.load(references, split.crop_size, torch.device("cpu"), 0, split.crop)
    batches = samples.iter_crops(extractor.preferred_batch_size)
    return extract_features(extractor, batches, len(references), "features of labeled samples")
