"""How training differs between the kinds of `Task`. `factory.ESTIMATORS` lists their networks."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from vlip.models.core.problem import ModelSpec, Problem
from vlip.models.core.task import Task
from vlip.models.data.pairs import Pairs
from vlip.models.factory import DEFAULT_DECODER, IMAGE_DECODERS
from vlip.models.training.hyperparameters import (
    Hyperparameters,
    choose_classification_hyperparameters,
    choose_image_hyperparameters,
    choose_image_prior_hyperparameters,
    choose_imputation_hyperparameters,
    choose_regression_hyperparameters,
    choose_silhouette_hyperparameters,
)
from vlip.models.training.methods import SUPERVISED_METHODS

ENCODERS = ("dense", "convolutional")
DECODERS = ("vitamin", *IMAGE_DECODERS)
MAX_DENSE_PIXEL_COUNT = 64 * 64  # a larger image gets the convolutional encoder by default
MAX_CONVOLUTIONAL_REUSE_FACTOR = 2  # simulation is cheap relative to a convolutional step
VITAMIN_CONTEXT_SIZE = 128


@dataclass(frozen=True, kw_only=True)
class TaskConfig:
    """The training settings of one kind of task.

    Attributes:
        methods: The training methods that it supports.
        choose_hyperparameters: Returns its defaults for a problem, a method and the training pairs.
        default_decoder: What `decoder='auto'` means.
        has_fixed_decoder: Whether `decoder=` is an error.
        uses_prior: Whether training samples targets from a prior, by default the training targets.
        augments_sequences: Whether a model with history trains on whole, augmented sequences
            instead of random windows.
        uses_validation_pairs: Whether to hold out pairs for early stopping.
        uses_single_fold: Whether cross-validation trains just one, shortened fold, to save time.
        pools_calibration_values: Whether all the values of a row share one calibration, so that
            fewer rows need to be held out.
        calibrates_on_masked_values: Whether there is no ground truth, so that calibration masks
            observed values and scores the predictions for them.
    """

    methods: tuple[str, ...]
    choose_hyperparameters: Callable[[Problem, str, Pairs | None], Hyperparameters]
    default_decoder: str = DEFAULT_DECODER
    has_fixed_decoder: bool = False
    uses_prior: bool = True
    augments_sequences: bool = False
    uses_validation_pairs: bool = True
    uses_single_fold: bool = False
    pools_calibration_values: bool = False
    calibrates_on_masked_values: bool = False


TASK_CONFIGS = {
    Task.REGRESSION: TaskConfig(
        methods=SUPERVISED_METHODS,
        choose_hyperparameters=choose_regression_hyperparameters,
    ),
    Task.SILHOUETTE: TaskConfig(
        methods=SUPERVISED_METHODS,
        choose_hyperparameters=choose_silhouette_hyperparameters,
    ),
    Task.IMAGE: TaskConfig(
        methods=SUPERVISED_METHODS,
        choose_hyperparameters=choose_image_hyperparameters,
        default_decoder="structured",
    ),
    Task.CLASSIFICATION: TaskConfig(
        methods=("pairs",),
        choose_hyperparameters=choose_classification_hyperparameters,
        has_fixed_decoder=True,
        uses_prior=False,
        augments_sequences=True,
        uses_validation_pairs=False,
        uses_single_fold=True,
    ),
    Task.IMPUTATION: TaskConfig(
        methods=("tae",),
        choose_hyperparameters=choose_imputation_hyperparameters,
        has_fixed_decoder=True,
        uses_prior=False,
        pools_calibration_values=True,
        calibrates_on_masked_values=True,
    ),
    Task.IMAGE_PRIOR: TaskConfig(
        methods=("prior",),
        choose_hyperparameters=choose_image_prior_hyperparameters,
        default_decoder="structured",
        uses_prior=False,
        pools_calibration_values=True,
    ),
}


def choose_hyperparameters(
    problem: Problem, method: str, training_pairs: Pairs | None, *, encoder: str, decoder: str
) -> Hyperparameters:
    """Return the task's default hyperparameters, adapted to `encoder` and `decoder`.

    Either of those may be "auto".
    """
    encoder = choose_encoder(problem.spec, encoder)
    decoder = choose_decoder(problem.spec, decoder)
    task = problem.spec.task
    if task is Task.SILHOUETTE and decoder in IMAGE_DECODERS:
        task = Task.IMAGE
    defaults = TASK_CONFIGS[task].choose_hyperparameters(problem, method, training_pairs)

    architecture = replace(defaults.architecture, encoder=encoder, decoder=decoder)
    if decoder == "vitamin":
        architecture = replace(architecture, component_count=0, context_size=VITAMIN_CONTEXT_SIZE)
    reuse_factor = defaults.reuse_factor
    if encoder == "convolutional":
        reuse_factor = min(reuse_factor, MAX_CONVOLUTIONAL_REUSE_FACTOR)
    return replace(defaults, architecture=architecture, reuse_factor=reuse_factor)


def choose_encoder(spec: ModelSpec, encoder: str) -> str:
    """Return the default encoder of `spec` for "auto", or else `encoder` after validating it."""
    if encoder == "auto":
        is_large_image = spec.space.is_image and len(spec.space) > MAX_DENSE_PIXEL_COUNT
        if _supports_convolution(spec) and (is_large_image or spec.task is Task.IMPUTATION):
            return "convolutional"
        return "dense"
    if encoder not in ENCODERS:
        raise ValueError(f"`encoder=` must be one of auto, {', '.join(ENCODERS)}; got {encoder!r}")
    if encoder == "convolutional" and not _supports_convolution(spec):
        raise ValueError(
            "`encoder='convolutional'` does not apply to this model, whose encoder is fixed; "
            "drop `encoder=`"
        )
    return encoder


def choose_decoder(spec: ModelSpec, decoder: str) -> str:
    """Return the default decoder of `spec` for "auto", or else `decoder` after validating it."""
    config = TASK_CONFIGS[spec.task]
    if decoder == "auto":
        if spec.task is Task.REGRESSION and spec.space.directions:
            return "vitamin"  # the only decoder with a density on the sphere
        return config.default_decoder
    if decoder not in DECODERS:
        raise ValueError(f"`decoder=` must be one of auto, {', '.join(DECODERS)}; got {decoder!r}")
    if config.has_fixed_decoder:
        raise ValueError(
            f"`decoder={decoder!r}` does not apply to {spec.task.name.lower()}, whose decoder is "
            "fixed; drop `decoder=`"
        )
    supported_decoders = IMAGE_DECODERS if spec.space.is_image else ("vitamin",)
    if decoder not in supported_decoders:
        raise ValueError(
            f"`decoder={decoder!r}` does not support targets of shape {spec.space.shape}; "
            f"use one of auto, {', '.join(supported_decoders)}"
        )
    return decoder


def _supports_convolution(spec: ModelSpec) -> bool:
    if spec.task is Task.CLASSIFICATION:
        return False
    if spec.task is Task.IMPUTATION:
        return spec.space.is_image
    has_raw_frames = spec.front_end == "plain" or spec.task is Task.IMAGE_PRIOR
    return has_raw_frames and len(spec.frame_spec.shape) > 0
