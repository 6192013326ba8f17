"""`vlip align`: align repeated trials in time, with the uncertainty of each warp."""

from functools import partial

import numpy as np

from vlip.drivers.arrays.named_arrays import ArraySource
from vlip.drivers.datasets.trials import read_trials
from vlip.drivers.tables.column_rules import ColumnOption
from vlip.models.utils.extras import require_extra
from vlip.pipeline.workflows.interactive.results import ArrayDict
from vlip.pipeline.workflows.progress import StageProgressCallback, ignore_progress

MAX_SAMPLE_COUNT = 10_000
MAX_WARP_VALUE_COUNT = 1 << 27  # samples × trials × time steps
MIN_RELATIVE_STD = 1e-12  # a channel that varies less than this times its mean is constant
MIN_CLOCK_DIFFERENCE = 0.05  # of a trial's duration; closer candidate clocks are fitted as one


def align(
    trials: ArraySource,
    *,
    samples: int = 200,
    seed: int = 0,
    warp: bool = True,
    column: ColumnOption = None,
    progress: StageProgressCallback = ignore_progress,
) -> dict[str, np.ndarray]:
    """Fit an aligned multi-task Gaussian process (Mikheeva et al., 2022) to J trials of length T.

    Args:
        trials: A path, a mapping or an array of `signals`, shape (J, T) or (J, T, channels), with
            NaN for missing values. Rows with a `sequence` array give one trial per sequence.
        samples: The number S of posterior samples of the warps.
        seed: The random seed of the samples.
        warp: If false, the same multi-task model is fitted without alignment.
        column: The roles of a table's columns, as "NAME=ROLE" or by name; see `docs/files.md`.
        progress: Called with "alignment", the completed steps and the total steps.

    Returns:
        The arrays that `vlip align` writes, which `docs/alignment.md` describes. They include
        the shared clock `times` (T,), the sampled `warps` (S, J, T), the most probable `warp`
        (J, T), and the `aligned` signals.
    """
    signals, times, channel_names = read_trials(trials, column=column)
    trial_count, trial_length = signals.shape[:2]
    max_sample_count = min(MAX_SAMPLE_COUNT, MAX_WARP_VALUE_COUNT // (trial_count * trial_length))
    if not 1 <= samples <= max_sample_count:
        raise ValueError(f"`samples=` must be between 1 and {max_sample_count}; got {samples}")
    require_extra("train", "aligning")
    import torch

    from vlip.calibration.alignment.fitting import fit_alignment
    from vlip.models.training.loop import use_single_thread

    values = np.ma.masked_invalid(np.atleast_3d(signals))
    channel_mean, channel_std = _compute_channel_statistics(values)
    standardised_values = ((values - channel_mean) / channel_std).filled(np.nan)

    trial_times = np.broadcast_to(times, (trial_count, trial_length))
    end_times = _find_end_times(trial_times, observed_mask=values.count(axis=2) > 0)
    candidate_clocks = _build_candidate_clocks(trial_times, end_times)
    shared_clock = times if times.ndim == 1 else _build_mean_clock(trial_times, end_times)
    start_time = shared_clock[0]
    duration = np.ptp(shared_clock)

    with use_single_thread(), torch.no_grad():
        model = fit_alignment(
            standardised_values, candidate_clocks, warp, partial(progress, "alignment")
        )
        normalised_clock = torch.tensor((shared_clock - start_time) / duration)
        generator = torch.Generator().manual_seed(seed)
        alignment = model.compute_alignment(samples, normalised_clock, generator)

    map_warp = start_time + duration * alignment.map_warp
    aligned_fit = channel_mean + channel_std * alignment.aligned_fit
    fitted = channel_mean + channel_std * alignment.fitted
    aligned = _resample_signals(values.filled(np.nan), map_warp, shared_clock, aligned_fit)
    result = {
        "warps": start_time + duration * alignment.warp_samples,
        "warp": map_warp,
        "times": shared_clock,
        "aligned": aligned.reshape(signals.shape),
        "aligned_fit": aligned_fit.reshape(signals.shape),
        "fitted": fitted.reshape(signals.shape),
        "noise": channel_std * alignment.noise_std,
        "latent": alignment.latent,
        "similarity": alignment.similarity,
    }
    if channel_names:
        result["names"] = np.array(channel_names)
    return ArrayDict(result)


def _compute_channel_statistics(values: np.ma.MaskedArray) -> tuple[np.ndarray, np.ndarray]:
    """Return each channel's mean and its standard deviation within trials, or 1 if constant."""
    mean = values.mean(axis=(0, 1)).filled(0)
    std = np.sqrt(values.var(axis=1).mean(axis=0).filled(0))
    return mean, np.where(std > MIN_RELATIVE_STD * abs(mean), std, 1)


def _find_end_times(times: np.ndarray, observed_mask: np.ndarray) -> np.ndarray:
    """Return the time of each trial's last observation. Both arguments have shape (J, T)."""
    first_times = np.where(observed_mask, times, np.inf).min(axis=1)
    last_times = np.where(observed_mask, times, -np.inf).max(axis=1)
    durations = last_times - first_times
    if (durations <= 0).any():
        raise ValueError(
            f"all observations of trial {durations.argmin()} have the same time; "
            "`times` must increase within each trial"
        )
    return last_times


def _build_candidate_clocks(times: np.ndarray, end_times: np.ndarray) -> list[np.ndarray]:
    """Return one or two normalisations of `times` (J, T), in which a trial runs from 0 to 1.

    Missing values at the end of a trial may mean that it had ended, or that it continued
    unobserved. Both interpretations are returned, unless they nearly agree.
    """
    start_times = times[:, :1]
    padded_clock = (times - start_times) / (times[:, -1:] - start_times)
    observed_clock = (times - start_times) / (end_times[:, None] - start_times)
    if abs(padded_clock - observed_clock).max() < MIN_CLOCK_DIFFERENCE:
        return [padded_clock]
    return [observed_clock, padded_clock]


def _build_mean_clock(times: np.ndarray, end_times: np.ndarray) -> np.ndarray:
    """Return T uniform times with the trials' mean start time and mean duration."""
    start_times = times[:, 0]
    mean_duration = (end_times - start_times).mean()
    return start_times.mean() + np.linspace(0, mean_duration, times.shape[1])


def _resample_signals(
    signals: np.ndarray, warps: np.ndarray, shared_clock: np.ndarray, aligned_fit: np.ndarray
) -> np.ndarray:
    """Interpolate `signals` at `shared_clock`, and fill the gaps and ends from `aligned_fit`."""
    trial_count, _, channel_count = aligned_fit.shape
    resampled = np.empty_like(aligned_fit)
    for trial, channel in np.ndindex(trial_count, channel_count):
        resampled[trial, :, channel] = np.interp(
            shared_clock, warps[trial], signals[trial, :, channel], left=np.nan, right=np.nan
        )
    return np.where(np.isnan(resampled), aligned_fit, resampled)
