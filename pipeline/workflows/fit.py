"""`vlip fit`: train and calibrate a model from files or arrays."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from numpy.typing import ArrayLike

from vlip.drivers.arrays.named_arrays import ArraySource, NamedArrays
from vlip.drivers.datasets.pairs import (
    ensure_list,
    estimate_rate_hz,
    log_dropped_pairs,
    open_array_sources,
)
from vlip.drivers.formats import open_imputation_arrays, open_named_arrays
from vlip.drivers.tables.column_rules import ColumnOption, use_column_rules
from vlip.models.core.problem import ModelSpec, Problem
from vlip.models.core.simulator import FileSimulator, Simulator
from vlip.models.core.task import Task
from vlip.models.data.independence import group_dependent_rows
from vlip.models.data.pairs import Pairs
from vlip.models.deployment.model_file import Model
from vlip.models.sensors import get_front_end_sensor
from vlip.models.utils.extras import require_extra
from vlip.pipeline.inference.model_selection import load_model
from vlip.pipeline.runtime.settings import check_name
from vlip.pipeline.workflows.interactive.inputs import (
    build_pairs,
    convert_data_frame,
    select_frame_sources,
)
from vlip.pipeline.workflows.interactive.priors import Prior, sample_prior_examples
from vlip.pipeline.workflows.problems.builder import build_problem
from vlip.pipeline.workflows.problems.empty_scenes import add_empty_scenes
from vlip.pipeline.workflows.problems.fine_tuning import (
    apply_model_correction,
    build_fine_tuning_problem,
)
from vlip.pipeline.workflows.problems.recurrence import choose_recurrence
from vlip.pipeline.workflows.problems.unpaired import (
    build_image_prior_problem,
    build_imputation_problem,
)
from vlip.pipeline.workflows.progress import StageProgressCallback, ignore_progress

logger = logging.getLogger(__name__)


def fit(
    pairs: ArraySource | Sequence[ArraySource] | None = None,
    targets: ArrayLike | None = None,
    *,
    frames: ArrayLike | None = None,
    labels: ArrayLike | None = None,
    names: Sequence[str] | None = None,
    units: Sequence[str] | str | None = None,
    prior: Prior | None = None,
    simulator: Simulator | str | None = None,
    unlabelled: ArraySource | Sequence[ArraySource] | None = None,
    empty: ArraySource | Sequence[ArraySource] | None = None,
    init: str | Path | Model | None = None,
    column: ColumnOption = None,
    noise: float | None = None,
    sensor: str | None = None,
    profile: str | Path | None = None,
    name: str | None = None,
    method: str = "auto",
    encoder: str = "auto",
    decoder: str = "auto",
    history: int | None = None,
    recurrent: bool | None = None,
    steps: int | None = None,
    batch: int | None = None,
    width: int | None = None,
    device: str = "auto",
    workers: int | None = None,
    cluster: str | None = None,
    seed: int = 0,
    checkpoint: Path | None = None,
    progress: StageProgressCallback = ignore_progress,
) -> Model:
    """Train and calibrate a model from any mix of pairs, a prior, a simulator and a sensor.

    Call it as `fit(frames, targets)` for arrays, or as `fit("pairs.npz")` for a file.
    `unlabelled` frames alone give a model that denoises them and imputes their missing values.
    A `prior` of images alone gives a model for `reconstruct`. Pairs that cannot be used are
    left out, with a logged warning. A hyperparameter that is None or "auto" is chosen from the
    data.

    Args:
        pairs: A path or a mapping with `frames` and either `targets` or class `labels`, or a
            list of those. With `targets` or `labels`, it is the array of frames (N, ...), whose
            rows are independent, or a mapping of `frames` and their `times` or `sequence`. A path
            such as "rig.mcap:a,b" gives one model from several streams of a session.
        targets: The true values of each frame, shape (N, ...): an array, a tensor or a data frame.
            Strings and booleans are class labels.
        frames: The array of frames, as a keyword in place of `pairs`.
        labels: The true class of each frame, shape (N,), in place of `targets`.
        names: The name of each column of `targets`, or of each integer in `labels`.
        units: The unit of each column of `targets`, or one for all.
        prior: The distribution of the targets. By default it is estimated from the pairs. It is
            one of: examples, as a path, a mapping or an array; a function `prior(count, rng)`
            that returns `count` rows of targets; a distribution of `scipy.stats` or
            `torch.distributions`, whose support bounds the posterior; or a list of independent
            distributions, or a dict of them by the name of each target.
        simulator: A function `simulate(targets, rng)` that returns one frame for each row of
            targets, or a reference to one in the form "FILE.py:NAME".
        unlabelled: Noisy frames with NaN for missing values, or a list of such sources.
        empty: Frames with no target, from which the model learns the status `absent`. By default
            they are the `empty` arrays of `pairs`, as `collect` writes them.
        init: A model or its path, to fine-tune on `pairs`. It fixes the targets and the layers.
        column: The roles of a table's columns, as "NAME=ROLE" or by name; see `docs/files.md`.
        noise: The standard deviation of the noise in `unlabelled`. By default it is learned.
        sensor: The name of a built-in sensor, which provides a prior, simulators and a front end.
        profile: The hardware settings of `sensor`: a TOML file, a recording, or the name of a
            shipped profile.
        name: The name of the model's stream. A built-in sensor's stream cannot be renamed.
        method: "auto", "vici", "device", "simulator", "pairs" or "mixed".
        encoder: "auto", "dense" or "convolutional".
        decoder: "auto", "vitamin", "structured", "diagonal" or "autoregressive".
        history: The number of consecutive frames that the model reads.
        recurrent: Whether the model keeps a state for a whole sequence, and infers velocities.
            By default only the radar's does. `history` is then only its time scale.
        steps: The number of training steps.
        batch: The number of frames in each training step.
        width: The width of the network's hidden layers.
        device: "auto", "cpu" or "cuda".
        workers: The number of processes that generate training data; 0 uses this process.
        cluster: The address of a Dask scheduler to use in place of local workers.
        seed: The random seed of the data split and of training.
        checkpoint: A directory for checkpoints, from which the same call resumes.
        progress: Called with the name of a stage, its completed steps and its total steps.

    Raises:
        ValueError: If the inputs are malformed, or do not define a problem together.
    """
    check_name(name)
    frame_sources = select_frame_sources(pairs, frames)
    pairs = build_pairs(frame_sources, targets, labels=labels, names=names, units=units)
    if prior is not None:
        prior = sample_prior_examples(prior, seed)
    if isinstance(simulator, str):
        simulator = FileSimulator.from_reference(simulator)
    with use_column_rules(column) as rules:
        prior_file = None if prior is None else open_named_arrays(prior, "targets", column=rules)
        pair_files = open_array_sources(pairs, column=rules)
        empty_files = open_array_sources(convert_data_frame(empty), column=rules)
        unlabelled_files = [
            open_imputation_arrays(source, column=rules)
            for source in ensure_list(convert_data_frame(unlabelled))
        ]
    initial_model = load_model(init)
    recorded_pairs: Pairs | None
    if initial_model:
        fixed_options = {
            "prior": prior_file,
            "simulator": simulator,
            "unlabelled": unlabelled_files or None,
            "sensor": sensor,
            "profile": profile,
            "method": method,
            "encoder": encoder,
            "decoder": decoder,
            "history": history,
            "recurrent": recurrent,
            "width": width,
        }
        problem, recorded_pairs = build_fine_tuning_problem(
            initial_model, pair_files, fixed_options
        )
    else:
        problem, recorded_pairs = _load_problem(
            pair_files=pair_files,
            prior_file=prior_file,
            simulator=simulator,
            unlabelled_files=unlabelled_files,
            sensor=sensor,
            profile=profile,
            history=history,
        )
        spec = choose_recurrence(
            problem.spec, recorded_pairs, recurrent=recurrent, history=history, decoder=decoder
        )
        problem = replace(problem, spec=spec)
    problem = add_empty_scenes(problem, empty_files, pair_files)
    if initial_model:
        problem, recorded_pairs = apply_model_correction(initial_model, problem, recorded_pairs)
    _check_noise(noise, problem.spec)
    if name and problem.spec.profile:
        raise ValueError(
            f"the stream of a built-in sensor is always named {problem.spec.sensor}; "
            f"drop `name={name!r}`"
        )
    require_extra("train", "fitting")
    from vlip.models.training.fit import FitOptions, fit_model

    if recorded_pairs:
        recorded_pairs = _drop_invalid_pairs(problem.spec, recorded_pairs, pair_files)
        recorded_pairs = group_dependent_rows(problem.spec, recorded_pairs)
    if name:
        problem = problem.replace_spec(sensor=name)
    options = FitOptions(
        method=method,
        encoder=encoder,
        decoder=decoder,
        noise=noise,
        may_extend_history=history is None and prior_file is None,
        has_measured_rate=estimate_rate_hz(pair_files) == problem.spec.frame_spec.rate_hz,
        steps=steps,
        batch=batch,
        width=width,
        seed=seed,
        device=device,
        workers=workers,
        cluster=cluster,
        checkpoint=checkpoint,
    )
    return fit_model(problem, recorded_pairs, options, progress, initial_model)


def _load_problem(
    *,
    pair_files: Sequence[NamedArrays],
    prior_file: NamedArrays | None,
    simulator: Simulator | None,
    unlabelled_files: Sequence[NamedArrays],
    sensor: str | None,
    profile: str | Path | None,
    history: int | None,
) -> tuple[Problem, Pairs | None]:
    """Return the problem that the inputs of `fit` define, with any pairs."""
    is_supervised = bool(pair_files or simulator)

    if unlabelled_files and not is_supervised:
        if prior_file or (history or 1) > 1:
            raise ValueError(
                "a model of `unlabelled=` frames uses no prior and no history; "
                "drop `prior=` and `history=`"
            )
        problem, frame_pairs = build_imputation_problem(unlabelled_files)
        if sensor:  # here it only names the stream
            problem = problem.replace_spec(sensor=sensor)
        return problem, frame_pairs

    if prior_file and not (is_supervised or sensor or profile):
        return build_image_prior_problem(prior_file)

    problem, recorded_pairs = build_problem(
        pair_files,
        prior_file=prior_file,
        simulator=simulator,
        sensor=sensor,
        profile=profile,
        history_length=history,
    )
    if unlabelled_files:
        logger.warning(
            "Left out the `unlabelled=` frames: they are used only without `pairs=` and "
            "`simulator=`"
        )
    return problem, recorded_pairs


def _check_noise(noise: float | None, spec: ModelSpec) -> None:
    if noise is None:
        return
    if spec.task is not Task.IMPUTATION:
        raise ValueError(f"`noise={noise}` applies only to a fit of `unlabelled=` frames; drop it")
    if not 0 <= noise < math.inf:
        raise ValueError(f"`noise=` must be a finite standard deviation of 0 or more; got {noise}")


def _drop_invalid_pairs(spec: ModelSpec, pairs: Pairs, files: Sequence[NamedArrays]) -> Pairs:
    """Return the pairs whose frames the sensor's front end accepts, and log the others."""
    from vlip.models.training.fit import drop_invalid_pairs

    valid_pairs = drop_invalid_pairs(spec, pairs)
    if len(valid_pairs) < len(pairs):
        sensor = get_front_end_sensor(spec.front_end)
        assert sensor is not None  # a generic front end rejects no frame
        log_dropped_pairs(files, pairs, valid_pairs, sensor.invalid_frame_reason)
    return valid_pairs
