"""The error and the coverage of two simulated radars that see one hand, alone and fused.

Each seed is one person and two boards, run through a rig file and read back from its recording.
"""

import argparse
import gc
import math
import tempfile
from pathlib import Path

import numpy as np
from tables import print_table

from vlip.pipeline.api import read_recording
from vlip.pipeline.supervisor import Settings, stream

# The distance between the radars in metres, the angle by which each turns inwards in degrees, and
# the second radar's profile.
LAYOUTS = {
    "parallel": (0.1, 0, "soli"),
    "inwards": (0.2, 30, "soli"),
    "mixed": (0.2, 30, "bgt60tr13c-gesture"),
}
STREAM_NAMES = ("left", "right", "both")
PALM_COLUMNS = slice(-3, None)


def write_rig(path: Path, layout: str) -> None:
    """Write a rig with the streams `STREAM_NAMES`, of which the last fuses the others."""
    distance_m, angle_deg, second_profile = LAYOUTS[layout]
    text = ""
    for name, side, profile in (("left", -1, "soli"), ("right", 1, second_profile)):
        half_angle = -side * math.radians(angle_deg) / 2
        text += f"[streams.{name}]\nsensor = 'soli'\nprofile = '{profile}'\n"
        text += f"position = [{side * distance_m / 2}, 0, 0]\n"
        text += f"orientation = [0, {math.sin(half_angle)}, 0, {math.cos(half_angle)}]\n"
    path.write_text(text + "[fusion.both]\nstreams = ['left', 'right']\n")


def score_session(path: Path) -> dict[str, dict[str, np.ndarray]]:
    """Return the scores of each stream's frames, by its name.

    A frame `is_shared` if it is part of an `ok` fused frame to which both radars contributed.
    """
    streams = {
        name: read_recording(f"{path}:{name}", frames=name == "both") for name in STREAM_NAMES
    }
    member_seqs = streams["both"]["frames"][:, :, 0].astype(int).T
    is_shared = (streams["both"]["status"] == "ok") & (member_seqs >= 0).all(axis=0)
    for name, seqs in zip(STREAM_NAMES[:2], member_seqs, strict=True):
        is_shared &= streams[name]["status"][seqs] == "ok"
    scores = {}
    for (name, arrays), seqs in zip(
        streams.items(), [*member_seqs, streams["both"]["seq"]], strict=True
    ):
        truth = arrays["truth"]
        is_ok = arrays["status"] == "ok"
        rows = is_ok & np.isfinite(truth).all(axis=1)
        scores[name] = {
            "is_ok": is_ok,
            "is_shared": np.isin(arrays["seq"], seqs[is_shared])[rows],
            "squared_error": np.square(arrays["mean"] - truth)[rows, PALM_COLUMNS].sum(axis=1),
            "is_covered": ((arrays["lower"] <= truth) & (truth <= arrays["upper"]))[rows],
        }
    return scores


def measure_layout(layout: str, seeds: range, frame_count: int) -> list[list[str]]:
    """Return a row of the table for each of `STREAM_NAMES`."""
    scores: dict[str, list[dict[str, np.ndarray]]] = {name: [] for name in STREAM_NAMES}
    with tempfile.TemporaryDirectory() as directory:
        rig_path = Path(directory) / "rig.toml"
        session_path = Path(directory) / "rig.mcap"
        write_rig(rig_path, layout)
        for seed in seeds:
            settings = Settings(
                config=rig_path,
                record=session_path,
                overwrite=True,
                seed=seed,
                frames=frame_count,
                speed=0,
                bind="tcp://127.0.0.1:*",
            )
            stream(settings)
            gc.collect()  # a run's streams refer to each other
            for name, stream_scores in score_session(session_path).items():
                scores[name].append(stream_scores)
    rows = []
    errors_mm = np.zeros((len(scores), 2))
    for index, (name, runs) in enumerate(scores.items()):
        joined = {key: np.concatenate([run[key] for run in runs]) for key in runs[0]}
        squared_errors = joined["squared_error"]
        errors_mm[index] = 1e3 * np.sqrt(
            [squared_errors[joined["is_shared"]].mean(), squared_errors.mean()]
        )
        cells = [f"{error_mm:.1f}" for error_mm in errors_mm[index]]
        if name == "both":
            changes = errors_mm[index] / errors_mm[:index].min(axis=0) - 1
            cells = [f"{cell} ({change:+.0%})" for cell, change in zip(cells, changes, strict=True)]
        is_covered = joined["is_covered"]
        fractions = (is_covered.mean(), is_covered[:, PALM_COLUMNS].mean(), joined["is_ok"].mean())
        rows.append([layout, name, *cells, *(f"{fraction:.1%}" for fraction in fractions)])
    return rows


def main() -> None:
    """Print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layout", choices=LAYOUTS, action="append")
    parser.add_argument("--runs", type=int, default=80)
    parser.add_argument("--frames", type=int, default=200)
    parser.add_argument("--seed", type=int, default=10_000)
    arguments = parser.parse_args()
    step = len(STREAM_NAMES)  # each stream adds its index to the rig's seed
    seeds = range(arguments.seed, arguments.seed + step * arguments.runs, step)
    layouts = arguments.layout or LAYOUTS
    rows = (row for layout in layouts for row in measure_layout(layout, seeds, arguments.frames))
    errors = ["Palm error on shared frames, mm", "On all `ok` frames"]
    print_table(["Layout", "Stream", *errors, "90% coverage", "Of the palm", "`ok`"], rows)


if __name__ == "__main__":
    main()
