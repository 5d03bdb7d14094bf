"""Creating, saving and loading the complete state of a learner."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lifelane.accel.cpu.threads import set_thread_count
from lifelane.accel.device import describe_environment, move_model_to_device, select_device
from lifelane.common.config import Params, Section, merge_params, section
from lifelane.common.errors import LifelaneError
from lifelane.learn.config import ResolvedConfig
from lifelane.learn.feature_engine import FeatureEngine
from lifelane.learn.feature_method import FeatureMethod
from lifelane.learn.initial_backbone import (
    InitialBackboneFactory,
    create_configured_backbone,
    create_initial_backbone,
)
from lifelane.learn.migrations import (
    add_exemplar_keys,
    migrate_format_1_state,
    migrate_format_2_state,
    migrate_saved_params,
)
from lifelane.learn.params import MethodRegistry, TrainParams
from lifelane.learn.rules import CHALLENGE_LIMITS
from lifelane.learn.trainer import Trainer, training_context
from lifelane.models.backbone_file import BackboneOrigin, load_backbone_weights
from lifelane.models.network import BACKBONE_PREFIX, Network
from lifelane.models.serialization import (
    move_tree_to_device,
    read_header,
    read_tensor,
    read_tree,
    validate_legacy_dtypes,
    write_tree,
)
from lifelane.shards.params import DataParams

# Stands for samples without a crop hash: those passed to `Learner.observe`, and all of format 1.
UNHASHED_SENTINEL = 0
# A saved learner has these `train` values, because the actual ones apply to a single run.
RUN_SPECIFIC_DEFAULTS = {"continue_from": "", "threads": "auto", "keep": "all"}
API_DEFAULT_METHOD = "adjusted_replay"  # unlike the pipeline's default, it needs no boundaries


@dataclass
class LearnerState:
    """Everything that a saved learner contains.

    Attributes:
        weights_sha256: The checksum of the backbone's initial weights.
        trained_hashes: The sorted crop hashes of the samples that have been trained on.
    """

    config: ResolvedConfig
    trainer: Trainer
    weights_sha256: str
    trained_hashes: np.ndarray

    @classmethod
    @training_context()
    def create(
        cls,
        config: ResolvedConfig,
        crop_size: int,
        backbone_factory: InitialBackboneFactory = create_initial_backbone,
    ) -> LearnerState:
        """Return a new state, or the one that `config.train.continue_from` names."""
        if config.train.continue_from:
            overrides = merge_params(config.to_params(), {"data.crop_size": crop_size})
            return cls._load_for_increment(
                Path(config.train.continue_from), config.registry, overrides
            )
        set_thread_count(config.train.threads)
        backbone = backbone_factory(config, crop_size)
        network = Network(backbone.module, backbone.summary, config.model, config.seed)
        trainer = _build_trainer(config, network)
        if trainer.device.type == "cpu":
            trainer.network.precision = config.cpu_precision
        trainer.rules.imagenet_pretraining_only = backbone.is_imagenet_only
        return cls(config, trainer, backbone.sha256, np.empty(0, np.int64))

    @classmethod
    def from_params(cls, params: Params, registry: MethodRegistry) -> LearnerState:
        """Return a new state, or the one that `train.continue_from` names, from partial `params`.

        An omitted parameter has its saved value if there is one, and its default otherwise.
        """
        if continue_from := section(params, "train", TrainParams).continue_from:
            return cls._load_for_increment(Path(continue_from), registry, params)
        config = ResolvedConfig.from_params({"method": API_DEFAULT_METHOD} | params, registry)
        return cls.create(config, _get_crop_size(params))

    @classmethod
    @training_context()
    def load(
        cls, path: Path, registry: MethodRegistry, overrides: Params | None = None
    ) -> LearnerState:
        """Load the learner saved at `path`, with `overrides` merged into its saved parameters.

        Raises:
            LifelaneError: If the file is missing or corrupt, or `overrides` changes a parameter
                that the saved state depends on.
        """
        overrides = overrides or {}
        tree = read_tree(path, "learner")
        device = select_device(overrides.get("device", "auto"))
        method = tree["params"]["method"]
        schema = registry[method].Params if method in registry else Section
        saved_params = migrate_saved_params(tree["params"], schema, device) | {"device": "auto"}
        saved_config = ResolvedConfig.from_params(saved_params, registry)
        params = merge_params(saved_params, overrides)
        config = ResolvedConfig.from_params(params, registry)
        crop_size = _get_crop_size(params)
        _validate_unchanged_params(
            path,
            _get_immutable_params(saved_config, _get_crop_size(saved_params)),
            _get_immutable_params(config, crop_size),
        )

        # The saved weights replace the initial ones, so pretrained weights are not downloaded.
        random_model = config.model.model_copy(update={"weights": "random"})
        set_thread_count(config.train.threads)
        backbone, summary = create_configured_backbone(
            replace(config, model=random_model), crop_size
        )
        trainer = _build_trainer(config, Network(backbone, summary, random_model, config.seed))
        if tree.get("has_int8_features") and config.model.precision == "auto":
            trainer.network.precision = "int8"  # the precision of the stored features
        state, version = add_exemplar_keys(tree["state"]), read_header(path, "learner")["format"]
        if version == 1:
            from lifelane.models.weights import is_pretrained_on_imagenet_only  # imports timm

            imagenet_only = is_pretrained_on_imagenet_only(saved_config.model)
            state = migrate_format_1_state(state, trainer.method, imagenet_only)
        if version < 3:
            if config.is_builtin_method:
                validate_legacy_dtypes(path, "learner", lambda _: True)
            state = migrate_format_2_state(state, trainer.method)
            origin = BackboneOrigin(weights=saved_config.model.weights, seed=saved_config.seed)
            tree |= {"backbone_origin": origin, "has_backbone": True}
        state["network"] |= _restore_backbone(path, tree, trainer.network)
        if _get_optimizer_signature(config) != _get_optimizer_signature(saved_config):
            state["optimizer"] = {}
        trainer.load_state_dict(move_tree_to_device(state, device))
        if isinstance(trainer.method, FeatureMethod) and "adapted_groups" in tree:
            trainer.method.adapted_groups = tree["adapted_groups"].numpy()
        trained_hashes = tree.get("learned", torch.tensor([UNHASHED_SENTINEL])).numpy()
        learner_state = cls(config, trainer, tree["weights_sha256"], trained_hashes)
        learner_state.set_bit_depth(tree.get("bit_depth", 0))
        return learner_state

    @classmethod
    def resume(cls, path: Path, config: ResolvedConfig) -> LearnerState:
        """Load the checkpoint at `path` to resume an interrupted run of `config`."""
        return cls.load(path, config.registry, config.to_params())

    @classmethod
    def _load_for_increment(
        cls, path: Path, registry: MethodRegistry, overrides: Params
    ) -> LearnerState:
        """Load a learner, and identify its unhashed samples as `read_trained_hashes` does."""
        state = cls.load(path, registry, overrides)
        state.trained_hashes = read_trained_hashes(path)
        return state

    def set_bit_depth(self, bit_depth: int) -> None:
        """Record the scale of the training images for predictions. 0 changes nothing."""
        network = self.trainer.network
        saved_depth = network.architecture.bit_depth
        if saved_depth and bit_depth and saved_depth != bit_depth:
            raise LifelaneError(
                f"{self.config.train.continue_from} was trained on {saved_depth}-bit images, but "
                f"the new ones were scaled from {bit_depth} bits. Add them with `lifelane update`."
            )
        network.architecture = replace(network.architecture, bit_depth=saved_depth or bit_depth)

    def record_hashes(self, crop_hashes: np.ndarray) -> None:
        """Add `crop_hashes` to `trained_hashes`."""
        self.trained_hashes = np.union1d(self.trained_hashes, crop_hashes)

    def record_unhashed_samples(self) -> None:
        """Add `UNHASHED_SENTINEL` to `trained_hashes`.

        This runs for every observed batch, so it uses a binary search instead of a union.
        """
        index = np.searchsorted(self.trained_hashes, UNHASHED_SENTINEL)
        if index == len(self.trained_hashes) or self.trained_hashes[index] != UNHASHED_SENTINEL:
            self.trained_hashes = np.insert(self.trained_hashes, index, UNHASHED_SENTINEL)

    def can_rebuild_backbone(self) -> bool:
        """Return whether the backbone follows from its origin, and its method never trains it."""
        engine = self.trainer.engine
        return isinstance(engine, FeatureEngine) and (
            "lora" in engine.network.backbone_origin
            or engine.backbone_sha256 == self.weights_sha256
        )

    def save(self, path: Path, with_backbone: bool = True) -> None:
        """Write the state to `path`. Omitting the backbone requires `can_rebuild_backbone()`."""
        self.trainer.engine.validate_weights()
        overrides = {"data": {"crop_size": self.trainer.crop_size}, "train": RUN_SPECIFIC_DEFAULTS}
        tree = {
            "params": merge_params(self.config.to_params(), overrides),
            "weights_sha256": self.weights_sha256,
            "learned": torch.from_numpy(self.trained_hashes),
            "backbone_origin": self.trainer.network.backbone_origin,
            "has_backbone": with_backbone,
            "bit_depth": self.trainer.network.architecture.bit_depth,
            "has_int8_features": self.trainer.network.precision == "int8",
            "state": self.trainer.state_dict(with_backbone),
        }
        engine = self.trainer.engine
        if isinstance(engine, FeatureEngine) and "lora" in engine.network.backbone_origin:
            tree["adapted_sha256"] = engine.backbone_sha256
            tree["adapted_groups"] = torch.from_numpy(engine.method.adapted_groups)
        write_tree(path, "learner", tree)

    def describe_environment(self) -> dict[str, str]:
        """Return the local device and libraries, and the precision that this learner uses there."""
        return describe_environment(self.trainer.device, self.trainer.network.precision)

    def get_run_metadata(self) -> Params:
        """Return the run's parameters, rule counts, initial weights and environment."""
        metadata: Params = {"params": self.config.to_params()}
        if form := self.config.method_class.form:
            metadata["form"] = form
        environment = self.describe_environment()
        metadata |= {
            "rules": self.trainer.rules.to_report(),
            "limits": CHALLENGE_LIMITS,
            "weights_sha256": self.weights_sha256,
            "environment": environment,
        }
        if "lora" in self.trainer.network.backbone_origin:
            metadata["is_adapted"] = True
        extractor_environment = self.trainer.engine.extractor_environment
        if extractor_environment and extractor_environment != environment:
            metadata["environment_of_features"] = extractor_environment
        return metadata


def read_trained_hashes(path: Path) -> np.ndarray:
    """Return the sorted crop hashes of the learner saved at `path`, without loading it.

    The file's checksum replaces `UNHASHED_SENTINEL`, so that the unhashed samples of different
    learners are not mistaken for the same data.
    """
    header = read_header(path, "learner")
    if header["format"] == 1:
        return np.array([header["crc32"]])
    hashes = read_tensor(path, "learned").numpy()
    return np.unique(np.where(hashes == UNHASHED_SENTINEL, header["crc32"], hashes))


def _restore_backbone(path: Path, tree: dict[str, Any], network: Network) -> dict[str, Any]:
    """Set the backbone's origin, and return the entries of the network's state that are omitted."""
    origin = network.backbone_origin = tree["backbone_origin"]
    if tree["has_backbone"]:
        return {}
    sha256 = tree.get("adapted_sha256", tree["weights_sha256"])
    weights = load_backbone_weights(path, sha256, network.architecture, origin)
    return {BACKBONE_PREFIX + name: tensor for name, tensor in weights.items()}


def _get_crop_size(params: Params) -> int:
    return section(params, "data", DataParams).crop_size


def _build_trainer(config: ResolvedConfig, network: Network) -> Trainer:
    move_model_to_device(network, select_device(config.device), config.model.precision)
    method_class = config.method_class
    if issubclass(method_class, FeatureMethod):
        return Trainer(FeatureEngine(method_class, config.options, config.train, network))

    # These import timm, which takes seconds.
    from lifelane.learn.gradient_engine import GradientEngine
    from lifelane.learn.method import Method

    assert issubclass(method_class, Method)
    return Trainer(GradientEngine(method_class, config.options, config.train, network))


def _get_optimizer_signature(config: ResolvedConfig) -> tuple[object, ...]:
    """Return the settings that invalidate a saved optimizer state when they change."""
    return config.train.optimizer, config.train.trained_blocks, config.train.freeze_backbone


def _get_immutable_params(config: ResolvedConfig, crop_size: int) -> dict[str, Any]:
    """Return the parameters that a saved state depends on, by their names in error messages."""
    model = config.model.model_dump(exclude={"weights", "precision", "adapt_samples"})
    options = config.options.model_dump(exclude=set(config.method_class.refitted))
    return {
        "method": config.method,
        "the mode (set by train.epochs, first_epochs and schedule)": config.method_class.form,
        "data.crop": config.crop,
        "data.crop_size": crop_size,
        **{f"model.{key}": value for key, value in model.items()},
        **{f"methods.{config.method}.{key}": value for key, value in options.items()},
    }


def _validate_unchanged_params(
    path: Path, saved_params: dict[str, Any], requested_params: dict[str, Any]
) -> None:
    for name, saved_value in saved_params.items():
        requested_value = requested_params.get(name)
        if requested_value != saved_value:
            raise LifelaneError(
                f"{path} was trained with {name} {saved_value!r}, not {requested_value!r}. "
                "Restore the saved value, or start a new learner."
            )
