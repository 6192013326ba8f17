"""`vlip simulate`: generate frames and targets from a built-in sensor or a fitted model."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np

from vlip.drivers.arrays.chunked_arrays import Block, ChunkedArrays
from vlip.drivers.arrays.target_conversion import convert_to_space
from vlip.drivers.datasets.pairs import read_prior_examples
from vlip.drivers.formats import open_named_arrays
from vlip.drivers.tables.column_rules import ColumnOption
from vlip.models.core.problem import LabelledSequence, ModelSpec
from vlip.models.data.empirical_prior import build_empirical_prior
from vlip.models.deployment.model_file import Model
from vlip.models.utils.extras import require_extra
from vlip.models.utils.parallel import WorkerPool, choose_worker_count
from vlip.pipeline.inference.model_selection import load_problem
from vlip.pipeline.workflows.interactive.priors import Prior, sample_prior_examples
from vlip.pipeline.workflows.interactive.results import ArrayDict
from vlip.pipeline.workflows.progress import ProgressCallback, ignore_progress, track_progress

SequenceSampler = Callable[[np.random.Generator], LabelledSequence]


def simulate(
    frames: int,
    *,
    sensor: str | None = None,
    profile: str | Path | None = None,
    model: str | Path | Model | None = None,
    prior: Prior | None = None,
    column: ColumnOption = None,
    seed: int = 0,
    workers: int | None = None,
    cluster: str | None = None,
    progress: ProgressCallback = ignore_progress,
) -> dict[str, np.ndarray]:
    """Simulate frames with their true targets.

    Args:
        frames: The number of frames.
        sensor: The name of the built-in sensor to simulate, if there is no `model`.
        profile: The hardware settings of `sensor`: a TOML file, a recording, or the name of a
            shipped profile.
        model: A model or its path, whose learned forward model generates the frames.
        prior: Examples, a function or a distribution, as for `fit`, in place of the examples of
            targets that `model` stores.
        column: The roles of the columns of `prior`, if it is a table.
        seed: The random seed. The results do not depend on `workers` or `cluster`.
        workers: The number of worker processes; 0 uses this process. By default a long
            simulation of a built-in sensor uses every CPU.
        cluster: The address of a Dask scheduler to use in place of local workers.
        progress: Called with the completed frame count and the total frame count.

    Returns:
        The arrays that `vlip simulate` writes: `frames`, `targets`, `times` in seconds,
        `sequence` for a time series, and the metadata of the sensor and the targets.
    """
    chunks = simulate_chunks(
        frames,
        sensor=sensor,
        profile=profile,
        model=model,
        prior=prior,
        column=column,
        seed=seed,
        workers=workers,
        cluster=cluster,
        progress=progress,
    )
    return ArrayDict(chunks.to_dict())


def simulate_chunks(
    frames: int,
    *,
    sensor: str | None,
    profile: str | Path | None,
    model: str | Path | Model | None,
    prior: Prior | None,
    column: ColumnOption,
    seed: int,
    workers: int | None,
    cluster: str | None,
    progress: ProgressCallback,
) -> ChunkedArrays:
    """Return the results of `simulate` lazily, so that they need not fit in memory."""
    if frames < 1:
        raise ValueError(f"`frames=` must be at least 1; got {frames}")
    if model is not None:
        spec, sampler = _load_model_sampler(model, prior, column, seed)
    elif sensor is not None and prior is None:
        problem = load_problem(sensor, profile)
        spec = problem.spec
        sampler = problem.sample_moving_target
    else:
        raise ValueError("pass either `model=`, or `sensor=` without `prior=`")
    if workers is None:
        workers = 0 if model else choose_worker_count(frames)
    blocks = _iter_blocks(spec, sampler, frames, seed, WorkerPool(workers, cluster))
    metadata = spec.to_metadata() | spec.space.to_metadata() | {"source": "sim"}
    return ChunkedArrays(track_progress(blocks, frames, progress), metadata)


def _load_model_sampler(
    model: str | Path | Model, prior: Prior | None, column: ColumnOption, seed: int
) -> tuple[ModelSpec, SequenceSampler]:
    require_extra("train", "simulating from a model")
    from vlip.models.solvers.model_simulator import build_model_simulator

    if not isinstance(model, Model):
        model = Model.load(model)
    empirical_prior = None
    if prior is not None:
        arrays = open_named_arrays(sample_prior_examples(prior, seed), "targets", column=column)
        space = model.spec.space
        examples = read_prior_examples(convert_to_space(arrays, space), space.names)
        empirical_prior = build_empirical_prior(model.spec, examples)
    return model.spec, build_model_simulator(model, empirical_prior)


def _iter_blocks(
    spec: ModelSpec, sampler: SequenceSampler, frame_count: int, seed: int, pool: WorkerPool
) -> Iterator[Block]:
    """Yield a block for each sequence, and truncate the last so that the total is `frame_count`."""
    has_sequences = spec.history_length > 1 or bool(spec.profile)
    start_row = 0
    sequences = pool.map(partial(_sample_sequence, sampler, seed), itertools.count())
    with closing(sequences):
        for sequence_index, sequence in enumerate(sequences):
            row_count = min(len(sequence.frames), frame_count - start_row)
            block = {
                "frames": sequence.frames[:row_count],
                "targets": sequence.targets[:row_count].reshape(-1, *spec.space.shape),
            }
            if has_sequences:
                block["sequence"] = np.full(row_count, sequence_index)
            block["times"] = (start_row + np.arange(row_count)) / spec.frame_spec.rate_hz
            yield block
            start_row += row_count
            if start_row == frame_count:
                return


def _sample_sequence(sampler: SequenceSampler, seed: int, sequence_index: int) -> LabelledSequence:
    """Sample with a generator that depends only on `seed` and the index, not on the worker."""
    return sampler(np.random.default_rng([seed, 0, sequence_index]))
