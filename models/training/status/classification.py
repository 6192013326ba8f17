"""Training a `SceneClassifier`, and limiting its false alarms on recorded pairs."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from vlip.models.core.problem import OUT_OF_RANGE, PRESENT, SCENE_ANOMALIES, LabelledSequence
from vlip.models.core.scores import ABSENCE_THRESHOLD, ANOMALY_THRESHOLD, FAINT_THRESHOLD
from vlip.models.networks.batch import Batch
from vlip.models.networks.estimators.network import Network
from vlip.models.networks.status.head import StatusHead
from vlip.models.training.batches import STATUS_RNG_STREAM, BatchIterator
from vlip.models.training.loop import RunContext, TrainingStage, train_network
from vlip.models.training.status.scenes import SceneSource

DATA_STAGE_NAME = "unusual scenes"
STAGE_NAME = "statuses"
BATCH_SIZE = 512
REUSE_FACTOR = 20  # how many times training uses each row
MAX_VALUE_COUNT = 1 << 27  # in the inputs of all rows
GROUP_ROW_COUNT = 1024  # independent frames that run through the network together
MAX_EMPTY_CALL_COUNT = 50  # consecutive calls that may give no sequence
ABSENT_FALSE_ALARM_FRACTION = 0.6  # of the false alarms of presence; the others are unfamiliar
MIN_FAINT_BAND_WIDTH = 0.5  # in log odds
MAX_TEST_ROW_COUNT = 8192
MAX_ACCURATE_ERROR = 2.0  # in predicted scales


def train_scene_classifier(
    network: Network,
    head: StatusHead,
    sources: Sequence[SceneSource],
    step_count: int,
    run_context: RunContext,
) -> None:
    """Train the classifier of `head` on the posteriors that `network` gives for `sources`."""
    classifier = head.classifier
    assert classifier is not None
    row_count = step_count * BATCH_SIZE // REUSE_FACTOR
    row_count = min(row_count, MAX_VALUE_COUNT // len(classifier.input_mean))
    total_weight = sum(source.weight for source in sources)
    parts: list[Batch] = []
    completed_count = 0
    for index, source in enumerate(sources):
        rng = np.random.default_rng([run_context.seed, STATUS_RNG_STREAM, index])
        sequences = sample_rows(source, round(row_count * source.weight / total_weight), rng)
        for batch in iterate_input_batches(network, head, sequences, source.accepts_accurate_poses):
            parts.append(batch)
            completed_count += batch.row_count
            run_context.progress(DATA_STAGE_NAME, min(completed_count, row_count), row_count)
    dataset = Batch.concatenate(parts)
    del parts
    classifier.fit_normalisation(dataset.features)
    dataset = dataset.to(run_context.device)

    def iterate_batches(first_step: int) -> BatchIterator:
        while True:
            yield dataset.sample_windows(BATCH_SIZE, 1)

    stage = TrainingStage(
        name=STAGE_NAME,
        step_count=step_count,
        learning_rate=5e-3,
        weight_decay=0.05,
        preconditioned=True,
    )
    train_network(classifier, iterate_batches, stage, run_context)


@torch.no_grad()
def limit_false_alarms(
    network: Network, head: StatusHead, sequences: Iterable[LabelledSequence], max_rate: float
) -> None:
    """Shift the logits until they flag at most `max_rate` of ordinary `sequences` each.

    What one label does not use of that rate, the others may.
    """
    classifier = head.classifier
    assert classifier is not None
    batches = iterate_input_batches(network, head, sequences)
    logits = torch.cat([classifier(batch.features) for batch in batches])
    is_presence = torch.tensor([label == PRESENT for label in head.scene_labels])
    excesses = torch.where(is_presence, FAINT_THRESHOLD - logits, logits - ANOMALY_THRESHOLD)
    rates = (excesses > 0).float().mean(0)
    remaining_rate = max_rate * len(rates)
    for rank, index in enumerate(rates.argsort()):
        rate = min(float(rates[index]), remaining_rate / (len(rates) - rank))
        remaining_rate -= rate
        shift = excesses[:, index].quantile(1 - rate).relu()
        classifier.logit_offsets[index] += shift if is_presence[index] else -shift
        if is_presence[index] and shift > 0:
            # The shift would leave many empty scenes too faint for `ok`, but not absent either.
            band_width = float(
                excesses[:, index].quantile(1 - rate * ABSENT_FALSE_ALARM_FRACTION) - shift
            )
            factor = (FAINT_THRESHOLD - ABSENCE_THRESHOLD) / max(band_width, MIN_FAINT_BAND_WIDTH)
            classifier.stretch_logit(int(index), max(factor, 1), FAINT_THRESHOLD)


def sample_rows(
    source: SceneSource, row_count: int, rng: np.random.Generator
) -> Iterator[LabelledSequence]:
    """Yield sequences with at least `row_count` rows, unless the source keeps giving none."""
    empty_call_count = 0
    while row_count > 0 and empty_call_count < MAX_EMPTY_CALL_COUNT:
        sequences = [sequence for sequence in source.sample(rng) if len(sequence.frames)]
        empty_call_count = 0 if sequences else empty_call_count + 1
        for sequence in sequences:
            row_count -= len(sequence.frames)
            yield sequence


@torch.no_grad()
def iterate_input_batches(
    network: Network,
    head: StatusHead,
    sequences: Iterable[LabelledSequence],
    accepts_accurate_poses: bool = False,
) -> Iterator[Batch]:
    """Yield the classifier's inputs as `features`, and its labels as `targets`."""
    for group in _group_sequences(sequences, network.spec.history_length):
        sequence = type(group[0]).concatenate(group)
        batch = Batch.from_sequence(sequence, network.front_end, network.spec.frame_spec)
        features, prediction = network.score_batch(batch)
        status_features = None
        if network.front_end.status_feature_count:
            frames = torch.tensor(network.spec.frame_spec.to_real(sequence.frames))
            status_features = network.front_end.extract_status_features(frames)
        inputs = head.build_inputs(
            features, status_features, prediction.scores, prediction.residuals
        )
        labels = torch.cat([_build_labels(part, head.scene_labels) for part in group])
        if accepts_accurate_poses:
            errors = (batch.targets - prediction.scores.mean[:, : head.target_count]).abs()
            scale = prediction.scores.scale[:, : head.target_count]
            errors[:, list(network.spec.space.circular_indices)] = 0
            is_accurate = (errors < MAX_ACCURATE_ERROR * scale).all(1)
            labels[is_accurate, head.scene_labels.index(OUT_OF_RANGE)] = 0
        is_finite = inputs.isfinite().all(1)
        yield batch._replace(features=inputs, targets=labels).select_rows(is_finite)


def _group_sequences(
    sequences: Iterable[LabelledSequence], history_length: int
) -> Iterator[list[LabelledSequence]]:
    """Yield each time series alone, or else enough sequences to amortise a call of torch."""
    group: list[LabelledSequence] = []
    for sequence in sequences:
        group.append(sequence)
        if history_length > 1 or sum(len(part.frames) for part in group) >= GROUP_ROW_COUNT:
            yield group
            group = []
    if group:
        yield group


def _build_labels(sequence: LabelledSequence, names: Sequence[str]) -> Tensor:
    """Return the labels (N, K). An empty scene has none for an anomaly."""
    flags = sequence.anomaly_mask
    if flags is None:
        flags = np.zeros((len(sequence.frames), len(SCENE_ANOMALIES)))
    columns = {
        name: np.where(sequence.presence_mask, column, np.nan)
        for name, column in zip(SCENE_ANOMALIES, flags.T, strict=True)
    }
    columns[PRESENT] = sequence.presence_mask
    return torch.tensor(np.stack([columns[name] for name in names], 1), dtype=torch.float32)
