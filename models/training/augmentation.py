"""Cropping and data augmentation for classifiers."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from vlip.models.data.pairs import Pairs, compute_run_indices
from vlip.models.networks.batch import Batch
from vlip.models.training.batches import BatchIterator

STATISTICS_ROW_COUNT = 4000  # the frames from which variances and correlations are estimated
MIN_CROP_SIZE = 8  # pixels
CROP_SIZE_MULTIPLE = 4  # pixels
CROPPED_VARIANCE_FRACTION = 0.002  # of the frames' variance, on each side of the box
CHANNEL_CORRELATION_THRESHOLD = 0.5
MAX_LOG_TIME_STRETCH = 0.3
MAX_TRIM_FRACTION = 1 / 6  # of a sequence, at each end
MAX_SHIFT_PIXELS = 2
LOG_GAIN_STD = 0.15


def find_crop_box(pairs: Pairs) -> tuple[int, ...]:
    """Return the region of the frames' last two axes that holds nearly all of their variance.

    The result is (top, bottom, left, right), with exclusive ends, or () if frames are not images.
    """
    shape = pairs.frames.shape[1:]
    if len(shape) < 2 or min(shape[-2:]) < MIN_CROP_SIZE:
        return ()
    variances = _sample_magnitudes(pairs).var(0)
    pixel_variances = variances.reshape(-1, *shape[-2:]).sum(0) + 1e-30
    top, bottom = _find_crop_range(pixel_variances.sum(1))
    left, right = _find_crop_range(pixel_variances.sum(0))
    return top, bottom, left, right


def has_correlated_channels(pairs: Pairs) -> bool:
    """Return whether the channels' mean correlation exceeds `CHANNEL_CORRELATION_THRESHOLD`.

    The differences between such channels mostly identify the person, and not the class.
    """
    frames = _sample_magnitudes(pairs)
    pixel_count = math.prod(frames.shape[-2:])
    images = (frames - frames.mean(0)).reshape(len(frames), -1, pixel_count)
    channel_count = images.shape[1]
    if channel_count == 1:
        return False
    # The variance of the channels' mean, relative to that of one channel.
    variance_ratio = np.square(images.mean(1)).mean() / (np.square(images).mean() + 1e-30)
    mean_correlation = (channel_count * variance_ratio - 1) / (channel_count - 1)
    return bool(mean_correlation > CHANNEL_CORRELATION_THRESHOLD)


class SequenceAugmenter:
    """A `BatchIteratorFactory` of whole sequences, each randomly trimmed and stretched in time.

    The one-hot targets are scaled, so that a frame weighs more the later it is in its gesture.

    Args:
        dataset: The training sequences, concatenated.
        grid_shape: The shape of the features if they are images, which are then also shifted and
            scaled at random. Otherwise None.
        max_sequence_length: A longer sequence is cropped to this many frames, at a random offset.
        batch_size: The minimum number of frames in a batch.
        device: The device of the batches.
    """

    def __init__(
        self,
        dataset: Batch,
        *,
        grid_shape: tuple[int, ...] | None,
        max_sequence_length: int,
        batch_size: int,
        device: str,
    ) -> None:
        self._grid_shape = grid_shape
        self._max_sequence_length = max_sequence_length
        self._batch_size = batch_size
        is_sequence_start = dataset.time_index.numpy() == 0
        self._sequence_offsets = np.append(np.flatnonzero(is_sequence_start), dataset.row_count)
        # A long sequence holds several gestures, so it is sampled more often.
        sequence_weights = np.maximum(np.diff(self._sequence_offsets) / max_sequence_length, 1)
        self._sequence_probabilities = sequence_weights / sequence_weights.sum()
        labels = dataset.targets.nan_to_num()
        frame_weights = compute_frame_weights(labels, is_sequence_start)
        self._dataset = dataset._replace(targets=labels * frame_weights[:, None]).to(device)

    def __call__(self, first_step: int) -> BatchIterator:
        """Yield batches indefinitely. They depend only on torch's seed, which each step sets."""
        while True:
            rng = np.random.default_rng(int(torch.randint(1 << 62, ())))
            sequences: list[Batch] = []
            while sum(sequence.row_count for sequence in sequences) < self._batch_size:
                sequences.append(self._sample_sequence(rng))
            yield Batch.concatenate(sequences)

    def _sample_sequence(self, rng: np.random.Generator) -> Batch:
        probabilities = self._sequence_probabilities
        sequence_index = rng.choice(len(probabilities), p=probabilities)
        start, end = self._sequence_offsets[sequence_index : sequence_index + 2]
        max_offset = max(end - start - self._max_sequence_length, 0)
        start += rng.integers(max_offset + 1)
        length = min(end - start, self._max_sequence_length)
        start_trim, end_trim = rng.uniform(0, MAX_TRIM_FRACTION * length, 2)
        time_step = np.exp(rng.uniform(-MAX_LOG_TIME_STRETCH, MAX_LOG_TIME_STRETCH))
        times = np.arange(start_trim, length - end_trim, time_step)

        sequence = self._dataset.select_rows(torch.from_numpy(start + times.astype(int)))
        features = sequence.features
        if self._grid_shape:
            features = _augment_images(features.float(), self._grid_shape, rng)
        time_index = torch.arange(sequence.row_count, device=features.device)
        return sequence._replace(features=features, time_index=time_index)


def _sample_magnitudes(pairs: Pairs) -> np.ndarray:
    row_indices = pairs.sample_subset(STATISTICS_ROW_COUNT).row_indices
    return abs(pairs.frames[row_indices]).astype(np.float32)


def _find_crop_range(variances: np.ndarray) -> tuple[int, int]:
    """Return the start and the exclusive end of the crop on one axis, with a shift margin."""
    cumulative_fractions = variances.cumsum() / variances.sum()
    first_index, last_index = np.searchsorted(
        cumulative_fractions, [CROPPED_VARIANCE_FRACTION, 1 - CROPPED_VARIANCE_FRACTION]
    ).tolist()
    min_size = last_index + 1 - first_index + MAX_SHIFT_PIXELS
    rounded_size = CROP_SIZE_MULTIPLE * math.ceil(min_size / CROP_SIZE_MULTIPLE)
    size = min(max(rounded_size, MIN_CROP_SIZE), len(variances))
    centred_start = (first_index + last_index + 1 - size) // 2
    start = min(max(centred_start, 0), len(variances) - size)
    return start, start + size


def compute_frame_weights(labels: Tensor, is_sequence_start: np.ndarray) -> Tensor:
    """Return 3 p² for each frame, where p is the completed fraction of its gesture.

    A gesture is a run of one class within one sequence. Its weights average about 1.
    """
    class_ids = torch.where(labels.any(1), labels.argmax(1) + 1, 0).numpy()  # 0 is unlabelled
    sequence_ids = np.cumsum(is_sequence_start)
    gesture_indices = compute_run_indices(sequence_ids * (labels.shape[1] + 1) + class_ids)
    gesture_lengths = np.bincount(gesture_indices)
    gesture_starts = gesture_lengths.cumsum() - gesture_lengths
    completed_counts = np.arange(len(labels)) + 1 - gesture_starts[gesture_indices]
    completed_fractions = completed_counts / gesture_lengths[gesture_indices]
    return torch.tensor(3 * completed_fractions**2, dtype=torch.float32)


def _augment_images(
    features: Tensor, grid_shape: tuple[int, ...], rng: np.random.Generator
) -> Tensor:
    """Shift the rows of flat images (T, F) by one random offset, and apply one random gain."""
    shift = int(rng.integers(-MAX_SHIFT_PIXELS, MAX_SHIFT_PIXELS + 1))
    gain = math.exp(rng.normal(0, LOG_GAIN_STD))
    shifted_images = pad(features.unflatten(1, grid_shape), (0, 0, shift, -shift))
    return gain * shifted_images.flatten(1)
