"""The `Sensor` record of the FMCW radar. Its hooks import torch only when they are called."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from vlip.models.core.problem import LabelledSequence, ModelSpec, Problem
from vlip.models.core.sensor import ForwardModelHooks, Sensor, SensorHyperparameters
from vlip.models.radar import hand_pose
from vlip.models.radar.problem import build_hand_problem
from vlip.models.radar.profile import RadarProfile

if TYPE_CHECKING:
    from vlip.models.networks.batch import Batch
    from vlip.models.networks.encoders.front_end import FrontEnd
    from vlip.models.radar.learned_model import LearnedRadar

BATCH_SIZE = 2400  # frames
# By the profile's `output`. Magnitudes hold no direction, so there is less to learn from them, and
# the pinch distance and the status compete in the loss with many targets that cannot be learned.
ARCHITECTURES: dict[str, dict[str, Any]] = {
    "complex": {"width": 160, "derived_weights": (0.7,), "missed_target_cost": 8},
    "magnitude": {
        "width": 96,
        "derived_weights": (10,),
        "status_weight": 8,
        "missed_target_cost": 1,
    },
}
# With more reuse, the network recognises scenes by their clutter and recalls their poses.
REUSE_FACTORS = {"complex": 1.5, "magnitude": 2.0}
# The encodings of all range bins have about this size together, within the range for one bin.
ENCODING_SIZE = 640
ROW_EMBEDDING_SIZE_RANGE = (32, 64)


def _build_front_end(spec: ModelSpec) -> "FrontEnd":
    from vlip.models.radar.front_end import build_radar_front_end

    return build_radar_front_end(RadarProfile.parse(spec.profile))


def _build_motion_front_end(spec: ModelSpec) -> "FrontEnd":
    from vlip.models.radar.motion_front_end import build_motion_front_end

    return build_motion_front_end(RadarProfile.parse(spec.profile))


def _choose_method(problem: Problem) -> str | None:
    """Prefer simulation for magnitudes, from which no forward model can locate the echoes."""
    if problem.sample_high_fidelity and not problem.spec.frame_spec.is_complex:
        return "device"
    return None


def _choose_hyperparameters(
    spec: ModelSpec, method: str, pair_count: int
) -> SensorHyperparameters | None:
    if len(spec.space.shape) != 1:
        return None
    profile = RadarProfile.parse(spec.profile)
    row_count = profile.tracked_bin_count
    row_embedding_size = int(np.clip(ENCODING_SIZE // row_count, *ROW_EMBEDDING_SIZE_RANGE))
    architecture = ARCHITECTURES[profile.output] | {"row_embedding_size": row_embedding_size}
    if method == "pairs":
        return SensorHyperparameters(
            step_count=max(600, pair_count // 10),
            learning_rate=1e-3,
            weight_decay=0.1,
            batch_size=BATCH_SIZE // 2,
            validation_interval=max(15, pair_count // 1000),
            architecture=architecture | {"dropout": 0.1},
        )
    return SensorHyperparameters(
        step_count=2000,
        learning_rate=2e-3,
        weight_decay=0.02,
        batch_size=BATCH_SIZE,
        preconditioned=True,
        matmul_precision="medium",
        reuse_factor=REUSE_FACTORS[profile.output],
        chunk_size=4 * BATCH_SIZE,
        architecture=architecture,
    )


def _supports_forward_model(problem: Problem) -> bool:
    """Return whether `problem` is the built-in one, with complex frames."""
    return problem.sample_high_fidelity is not None and problem.spec.frame_spec.is_complex


def _build_forward_model(
    spec: ModelSpec, sequences: Sequence[LabelledSequence]
) -> tuple["LearnedRadar", "Batch"]:
    from vlip.models.radar.learned_model import LearnedRadar

    time_series = [sequence for sequence in sequences if len(sequence.frames) > 1]
    if not time_series:
        raise ValueError(
            "a radar's `pairs=` must be time series, but no sequence has 2 or more frames; "
            "add the array `sequence` to the file"
        )
    model = LearnedRadar(RadarProfile.parse(spec.profile), len(time_series))
    return model, model.prepare_training_data(time_series)


def _load_forward_model(spec: ModelSpec, arrays: Mapping[str, np.ndarray]) -> "LearnedRadar":
    import torch

    from vlip.models.radar.learned_model import LearnedRadar

    sequence_count = len(arrays["palm_distance_std"])
    model = LearnedRadar(RadarProfile.parse(spec.profile), sequence_count)
    model.load_state_dict({name: torch.tensor(array) for name, array in arrays.items()})
    return model


SENSOR = Sensor(
    name="soli",
    settings_class=RadarProfile,
    problem_factory=build_hand_problem,
    shipped_profile_names=("soli", "deep-soli", "bgt60tr13c-gesture"),
    is_inferred_from_pairs=False,
    front_ends={"radar": _build_front_end, "radar-motion": _build_motion_front_end},
    windowed_front_end="radar",
    has_compact_features=False,
    uses_phase=True,
    suits_generic_forward_model=False,  # echoes interfere, so a frame is speckle
    choose_method=_choose_method,
    choose_hyperparameters=_choose_hyperparameters,
    forward_model=ForwardModelHooks(
        supports_problem=_supports_forward_model,
        build=_build_forward_model,
        load=_load_forward_model,
        max_pair_count=10_000,
        step_count=1000,
        learning_rate=4e-2,
        batch_size=24,
    ),
    derived_space=hand_pose.DERIVED_SPACE,
    compute_derived=hand_pose.compute_derived,
    compute_orientation=hand_pose.compute_orientation,
)
