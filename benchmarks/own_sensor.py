"""`vlip fit` with 500 pairs and a misspecified simulator, against sbi and the exact posterior.

Usage:
    python benchmarks/own_sensor.py [SENSOR ...]

An error is the RMSE of the posterior mean, in units of each target's prior standard deviation.
"""

import argparse
import time

import numpy as np
from sbi_baseline import fit_sbi, sample_sbi_posterior
from synthetic_sensors import SENSORS
from tables import print_table

from vlip.pipeline import api

TRAINING_PAIR_COUNT = 500
PRIOR_SAMPLE_COUNT = 10_000
TEST_PAIR_COUNT = 4000
SCORED_PAIR_COUNT = 500  # errors use only the first test pairs
CALIBRATION_PAIR_COUNT = 100
UNLABELLED_FRAME_COUNT = 1000
DRIFTED_GAIN = 1.2
DRIFTED_OFFSET = 0.2  # in standard deviations of the values
SBI_ESTIMATOR_NAMES = ("maf", "nsf", "mdn")
MIN_SAMPLE_WEIGHT = 1e-9  # keeps a mean defined if all samples are outside the prior

ACCURACY_HEADER = [
    "Sensor",
    "Exact",
    "vlip",
    "sbi's best on the pairs",
    "sbi, simulator then pairs",
    "vlip's 90% coverage",
    "vlip's fit, s",
]
ROBUSTNESS_HEADER = [
    "Sensor",
    "Ordinary",
    "Two targets",
    "Dead region",
    "Gain × 2",
    "Gain × 0.5",
]
DRIFT_HEADER = ["Sensor", "No drift", "Drifted", "`--unlabelled`", "`--pairs`"]


def compute_error(sensor, means, targets):
    """Return the RMSE of the first `SCORED_PAIR_COUNT` means, in standard deviations."""
    errors = sensor.compute_difference(means[:SCORED_PAIR_COUNT], targets[:SCORED_PAIR_COUNT])
    standardised_errors = errors / targets.std(axis=0)
    return np.sqrt(np.mean(standardised_errors**2))


def compute_exact_error(sensor, test_pairs, rng):
    """Return the error of the exact posterior mean."""
    frames = test_pairs["frames"][:SCORED_PAIR_COUNT]
    targets = test_pairs["targets"][:SCORED_PAIR_COUNT]
    means = [
        sensor.compute_posterior_mean(frame, true_target, rng)
        for frame, true_target in zip(frames, targets, strict=True)
    ]
    return compute_error(sensor, np.array(means), test_pairs["targets"])


def compute_sbi_error(sensor, test_pairs, estimator_name, *stages):
    """Train sbi on `stages`, as `fit_sbi` does, and return the error of its posterior mean.

    Samples outside the prior are ignored, and an angle has a circular mean.
    """
    network = fit_sbi(estimator_name, *stages)
    samples = sample_sbi_posterior(network, test_pairs["frames"][:SCORED_PAIR_COUNT])
    is_in_bounds = (sensor.low <= samples) & (samples <= sensor.high)
    weights = is_in_bounds.all(axis=2, keepdims=True) + MIN_SAMPLE_WEIGHT
    linear_means = (weights * samples).sum(axis=1) / weights.sum(axis=1)
    circular_means = np.angle((weights * np.exp(1j * samples)).sum(axis=1))
    means = np.where(sensor.periodic_mask, circular_means, linear_means)
    return compute_error(sensor, means, test_pairs["targets"])


def compute_coverage(sensor, model, test_pairs):
    """Return the fraction of the targets that lie within their 90% intervals."""
    result = api.infer(test_pairs["frames"], model=model, samples=2)
    # An angle's interval may extend beyond ±π, so unwrap each target around its mean.
    targets = result["mean"] + sensor.compute_difference(test_pairs["targets"], result["mean"])
    return np.mean((result["lower"] <= targets) & (targets <= result["upper"]))


def sample_two_target_frames(sensor, targets, rng):
    """Sample frames that each superpose two of `targets`, with the background counted once."""
    first_means = sensor.compute_mean_frames(targets)
    second_means = first_means[::-1]
    background = np.minimum(np.median(first_means, axis=0), second_means.clip(0))
    return sensor.add_noise(first_means + second_means - background, rng)


def add_dead_region(frames):
    """Return a copy of `frames` in which a contiguous sixth of the cells is zero."""
    cells = frames.reshape(len(frames), -1).copy()
    cell_count = cells.shape[1]
    cells[:, cell_count // 3 : cell_count // 2] = 0
    return cells.reshape(frames.shape)


def measure_drift(sensor, model, test_pairs, rng):
    """Return the error and the coverage, as text, in each case that `DRIFT_HEADER` names."""
    offset = DRIFTED_OFFSET * test_pairs["frames"].std()

    def apply_drift(pairs):
        return pairs | {"frames": DRIFTED_GAIN * pairs["frames"] + offset}

    def format_result(model, pairs):
        means = api.infer(pairs["frames"], model=model, samples=2)["mean"]
        error = compute_error(sensor, means, pairs["targets"])
        return f"{error:.3f}, {compute_coverage(sensor, model, pairs):.1%}"

    unlabelled = apply_drift(sensor.sample_pairs(UNLABELLED_FRAME_COUNT, rng))["frames"]
    pairs = apply_drift(sensor.sample_pairs(CALIBRATION_PAIR_COUNT, rng))
    models = [model, api.calibrate(model, unlabelled=unlabelled), api.calibrate(model, pairs)]
    drifted_pairs = apply_drift(test_pairs)
    return [
        format_result(model, test_pairs),
        *(format_result(one, drifted_pairs) for one in models),
    ]


def measure_robustness(sensor, model, test_pairs, rng):
    """Return the fraction of `unfamiliar` frames without a fault, and with each of four."""
    frames = test_pairs["frames"]
    two_target_frames = sample_two_target_frames(sensor, test_pairs["targets"], rng)
    unfamiliar_fractions = []
    for variant in (frames, two_target_frames, add_dead_region(frames), 2 * frames, frames / 2):
        statuses = api.infer(variant, model=model, samples=2)["status"]
        unfamiliar_fractions.append(np.mean(statuses == "unfamiliar"))
    return unfamiliar_fractions


def build_rows(sensor_name, seed):
    """Fit vlip and sbi for one sensor, and return its row of each table."""
    sensor = SENSORS[sensor_name]
    rng = np.random.default_rng(seed)
    training_pairs = sensor.sample_pairs(TRAINING_PAIR_COUNT, rng)
    test_pairs = sensor.sample_pairs(TEST_PAIR_COUNT, rng)
    prior_targets = sensor.sample_prior(PRIOR_SAMPLE_COUNT, rng)

    start_time = time.perf_counter()
    model = api.fit(training_pairs, prior=prior_targets, simulator=sensor.simulator, seed=seed)
    fit_duration_s = time.perf_counter() - start_time

    exact_error = compute_exact_error(sensor, test_pairs, rng)
    vlip_means = api.infer(test_pairs, model=model)["mean"]
    vlip_error = compute_error(sensor, vlip_means, test_pairs["targets"])
    pair_stage = (training_pairs["targets"], training_pairs["frames"])
    simulation_stage = (prior_targets, sensor.simulator(prior_targets, rng))
    best_sbi_error = min(
        compute_sbi_error(sensor, test_pairs, name, pair_stage) for name in SBI_ESTIMATOR_NAMES
    )
    fine_tuned_error = compute_sbi_error(sensor, test_pairs, "maf", simulation_stage, pair_stage)

    accuracy_row = [
        sensor_name,
        *(f"{error:.3f}" for error in (exact_error, vlip_error, best_sbi_error, fine_tuned_error)),
        f"{compute_coverage(sensor, model, test_pairs):.1%}",
        f"{fit_duration_s:.0f}",
    ]
    fractions = measure_robustness(sensor, model, test_pairs, rng)
    robustness_row = [sensor_name, *(f"{fraction:.1%}" for fraction in fractions)]
    return (
        accuracy_row,
        robustness_row,
        [sensor_name, *measure_drift(sensor, model, test_pairs, rng)],
    )


def main():
    """Print the tables for the sensors on the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "sensors", nargs="*", default=list(SENSORS), help=f"any of {', '.join(SENSORS)}"
    )
    parser.add_argument("--seed", type=int, default=10, help="seed of the data and vlip's training")
    arguments = parser.parse_args()
    sensor_rows = [build_rows(sensor_name, arguments.seed) for sensor_name in arguments.sensors]
    headers = (ACCURACY_HEADER, ROBUSTNESS_HEADER, DRIFT_HEADER)
    for header, rows in zip(headers, zip(*sensor_rows, strict=True), strict=True):
        print_table(header, rows)


if __name__ == "__main__":
    main()
