"""The default `fit` beside scikit-learn and sbi, on the public sets of real pairs.

Usage:
    python benchmarks/real_pairs.py $VLIP_DATA [SET ...] [--validate] [--peers sklearn boosting sbi]

scikit-learn gets its best result on the scored pairs, over its estimators, their settings and these
features: raw, standardised, logarithmic, and for a time series each with causal smoothing. The
other peers get the same features. The points of `mars` are first binned into histograms.
"""

import argparse
import time
from itertools import product
from pathlib import Path

import numpy as np
from real_datasets import DATASETS
from sbi_baseline import fit_sbi, sample_sbi_posterior
from scipy.signal import lfilter
from sklearn.ensemble import ExtraTreesRegressor, HistGradientBoostingRegressor
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import RidgeCV
from sklearn.multioutput import MultiOutputRegressor
from sklearn.neighbors import KNeighborsRegressor
from tables import print_table

from vlip.pipeline.api import fit, infer

SMOOTHING_FACTORS = (0.6, 0.85)
HISTOGRAM_BIN_COUNT = 6  # on each axis of space
MAX_KERNEL_ROW_COUNT = 4000
MAX_SCORED_ROW_COUNT = 2000


class Scorer:
    """Scores estimates of `dataset`'s targets on evenly spaced labelled rows of `scored_pairs`."""

    def __init__(self, dataset, scored_pairs):
        self.dataset = dataset
        rows = np.flatnonzero(np.isfinite(scored_pairs["targets"]).all(axis=1))
        self.rows = rows[:: -(-len(rows) // MAX_SCORED_ROW_COUNT)]
        self.truth = scored_pairs["targets"][self.rows, dataset.columns]
        self.is_angle = dataset.unit == "degrees"

    def compute_offsets(self, values):
        """Return `values` (rows, scored targets) minus the truth, wrapped for an angle."""
        offsets = values - self.truth
        return np.angle(np.exp(1j * offsets)) if self.is_angle else offsets

    def compute_error(self, means):
        """Return the data set's metric, in its unit."""
        errors = self.dataset.unit_factor * self.compute_offsets(means)
        return abs(errors).mean() if self.dataset.metric == "MAE" else np.sqrt(np.mean(errors**2))

    def encode_targets(self, targets):
        """Return the scored columns of `targets`, with an angle as its cosine and its sine."""
        targets = targets[:, self.dataset.columns]
        return np.hstack([np.cos(targets), np.sin(targets)]) if self.is_angle else targets

    def decode_targets(self, values):
        """Invert `encode_targets`."""
        values = values.reshape(len(values), -1)
        return np.arctan2(values[:, 1:], values[:, :1]) if self.is_angle else values


def bin_points(frames, training_frames):
    """Return the square root of a histogram of each frame's points (64, 5) in space."""
    points = training_frames[training_frames.any(axis=2)][:, :3]
    edges = np.quantile(points, np.linspace(0, 1, HISTOGRAM_BIN_COUNT + 1)[1:-1], axis=0)
    indices = [np.digitize(frames[..., axis], edges[:, axis]) for axis in range(3)]
    cells = np.ravel_multi_index(indices, (HISTOGRAM_BIN_COUNT,) * 3)
    counts = np.zeros((len(frames), HISTOGRAM_BIN_COUNT**3))
    np.add.at(counts, (np.arange(len(frames))[:, None], cells), frames.any(axis=2))
    return np.sqrt(counts)


def smooth_features(features, sequence, factor):
    """Return the exponential moving average of `features` within each sequence."""
    parts = np.split(features, np.flatnonzero(np.diff(sequence)) + 1)
    filters = ([1 - factor], [1, -factor])
    return np.concatenate(
        [lfilter(*filters, part, axis=0, zi=factor * part[:1])[0] for part in parts]
    )


def list_features(name, pairs, scored_pairs):
    """Return each kind of features by name, as the arrays of both sets of pairs."""
    both_frames = [pairs["frames"], scored_pairs["frames"]]
    if name == "mars":
        variants = {"histograms": [bin_points(frames, both_frames[0]) for frames in both_frames]}
    else:
        raw = [frames.reshape(len(frames), -1).astype(float) for frames in both_frames]
        variants = {
            "raw": raw,
            "standardised": [(array - raw[0].mean(0)) / (raw[0].std(0) + 1e-9) for array in raw],
            "logarithmic": [np.arcsinh(array) for array in raw],
        }
    if "sequence" in pairs:
        sequences = [pairs["sequence"], scored_pairs["sequence"]]
        for (label, arrays), factor in product(list(variants.items()), SMOOTHING_FACTORS):
            smoothed = map(smooth_features, arrays, sequences, (factor, factor))
            variants[f"{label}, smoothed by {factor}"] = list(smoothed)
    return variants


def list_estimators(peer, features):
    """Return the scikit-learn estimators of `peer` by name."""
    if peer == "boosting":
        return {"boosting": MultiOutputRegressor(HistGradientBoostingRegressor(random_state=0))}
    estimators = {"ridge": RidgeCV(np.logspace(-3, 5, 9))}
    estimators |= {f"{k}-NN": KNeighborsRegressor(k, weights="distance") for k in (3, 10)}
    for width, penalty in ((0.5, 0.03), (4, 0.001)):
        gamma = 1 / (2 * width * features.var(axis=0).sum())
        estimators[f"kernel ridge {width}"] = KernelRidge(penalty, kernel="rbf", gamma=gamma)
    estimators["extra trees"] = ExtraTreesRegressor(50, max_features="sqrt", random_state=0)
    return estimators


def predict_with_estimator(estimator, features, targets, scored_features):
    """Fit `estimator` to the centred `targets`, and return its predictions."""
    rows = np.random.default_rng(0).permutation(len(features))
    if isinstance(estimator, KernelRidge):
        rows = rows[:MAX_KERNEL_ROW_COUNT]
    centred_targets = (targets - targets.mean(axis=0))[rows]
    if isinstance(estimator, ExtraTreesRegressor):
        centred_targets = centred_targets.squeeze()
    predictions = estimator.fit(features[rows], centred_targets).predict(scored_features)
    return predictions.reshape(len(scored_features), -1) + targets.mean(axis=0)


def measure_peer(peer, variants, pairs, scorer):
    """Return the lowest error of `peer`, with the features and the estimator that gave it."""
    is_labelled = np.isfinite(pairs["targets"]).all(axis=1)
    targets = scorer.encode_targets(pairs["targets"][is_labelled])
    results = []
    for label, (features, scored_features) in variants.items():
        features = features[is_labelled]
        scored_features = scored_features[scorer.rows]
        if peer == "sbi":
            network = fit_sbi("mdn", (targets, features))
            predictions = {"MDN": sample_sbi_posterior(network, scored_features).mean(axis=1)}
        else:
            predictions = {
                name: predict_with_estimator(estimator, features, targets, scored_features)
                for name, estimator in list_estimators(peer, features).items()
            }
        for name, values in predictions.items():
            results.append((scorer.compute_error(scorer.decode_targets(values)), label, name))
    return min(results)


def measure_vlip(pairs, scored_pairs, scorer):
    """Return the error, coverage, median width and CPU time of the default fit, as text."""
    start_s = time.process_time()
    model = fit(pairs, workers=0)
    duration_s = time.process_time() - start_s
    result = infer(scored_pairs, model=model, samples=2)
    mean, lower, upper = (
        result[name][scorer.rows, scorer.dataset.columns] for name in ("mean", "lower", "upper")
    )
    truth = mean - scorer.compute_offsets(mean)
    coverage = np.mean((lower <= truth) & (truth <= upper))
    width = scorer.dataset.unit_factor * np.median(upper - lower)
    parts = [model.spec.front_end, *model.architecture["baselines"]]
    error = f"{scorer.compute_error(mean):.3g} ({', '.join(parts)})"
    return [error, f"{coverage:.1%}", f"{width:.3g}", f"{duration_s:.0f}"]


def measure_row(name, arguments):
    """Return the table's row for the data set `name`."""
    dataset = DATASETS[name]
    pairs, scored_pairs = dataset.load(arguments.directory, arguments.validate)
    scorer = Scorer(dataset, scored_pairs)
    row = [f"`{name}`", f"{dataset.metric}, {dataset.unit}"]
    row += measure_vlip(pairs, scored_pairs, scorer)
    variants = list_features(name, pairs, scored_pairs) if arguments.peers else {}
    for peer in arguments.peers:
        error, label, estimator_name = measure_peer(peer, variants, pairs, scorer)
        row.append(f"{error:.3g} ({estimator_name}; {label})")
        variants = {label: variants[label]}  # the slower peers get the first one's best features
    return [*row, dataset.published]


def main():
    """Print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="the directory of the public recordings")
    parser.add_argument("sets", nargs="*", choices=list(DATASETS))
    parser.add_argument("--validate", action="store_true", help="score part of the training pairs")
    peers = ["sklearn", "boosting", "sbi"]
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers)
    arguments = parser.parse_args()
    header = ["Set", "Error", "vlip", "90% coverage", "Median width", "Fit, CPU s"]
    rows = (measure_row(name, arguments) for name in arguments.sets or DATASETS)
    print_table([*header, *arguments.peers, "Published"], rows)


if __name__ == "__main__":
    main()
