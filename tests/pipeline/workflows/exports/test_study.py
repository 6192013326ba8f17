"""One table from several sessions and streams."""

import csv
import json
import tracemalloc
from contextlib import closing

import numpy as np
import pytest

from vlip.drivers.messages import Frame, pack_frame, pack_message
from vlip.drivers.sessions.header import RecordedStream
from vlip.drivers.sessions.writer import SessionWriter
from vlip.models.deployment.model_file import Model
from vlip.models.sensors import get_shipped_model_path
from vlip.pipeline.api import convert
from vlip.pipeline.workflows.exports.recordings import TARGET_ARRAY_NAMES
from vlip.pipeline.workflows.exports.study import QuantityAxis

SECOND_NS = 10**9


@pytest.fixture(scope="module")
def models():
    """A plane (`distance`, `tilt_x`, `tilt_y`), and a finger (`x`, `y`, `z`, `pitch`, `yaw`)."""
    names = {"plane": "tmf8820", "finger": "capacitive"}
    return {key: Model.load(get_shipped_model_path(name)) for key, name in names.items()}


def write_session(path, models, meta, events=(), frame_count=2):
    """Write a frame of each stream each second. Target `i` of frame `n` is `n + i / 4`."""
    streams = {
        name: RecordedStream({"origin": "device", "seed": 0}, model)
        for name, model in models.items()
    }
    path.parent.mkdir(exist_ok=True)
    with path.open("wb") as file, closing(SessionWriter(file, streams, True, meta)) as writer:
        for seq, (label, data) in enumerate(events):
            writer.write(b"event", pack_message(seq, (seq + 1) * SECOND_NS, label=label, data=data))
        for seq in range(frame_count):
            for name, model in models.items():
                for kind, payload in build_messages(seq, model).items():
                    writer.write(f"{kind}/{name}".encode(), payload)
    return path


def build_messages(seq, model):
    time_ns = seq * SECOND_NS
    frame_message = {"frame": pack_frame(Frame(seq, time_ns, np.ones(2)))}
    if model is None:
        return frame_message
    space = model.spec.space
    value = (seq + np.arange(len(space)) / 4).tolist()
    pose = {"names": space.names, "units": space.units, "value": value}
    return {
        "pose": pack_message(seq, time_ns, status="ok", frame_id="rig", **pose),
        "uncertainty": pack_message(seq, time_ns, level=0.9, covariance=None, novelty=0),
        "truth": pack_message(seq, time_ns, **pose | {"value": [-1] * len(space)}),
    } | frame_message


def read_columns(path):
    with path.open(newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    assert len(set(header)) == len(header)
    return dict(zip(header, map(list, zip(*rows, strict=True)), strict=True))


@pytest.fixture
def session_paths(tmp_path, models):
    first_events = [("go", {"size": 3, "offset": -2})]
    second_events = [("=go again", {"size": "large", "hand": "@left"})]
    second_meta = {"participant": "P002", "glove": "-5"}
    return [
        write_session(tmp_path / "a" / "take.mcap", models, {"participant": "P1"}, first_events),
        write_session(
            tmp_path / "b" / "take.mcap",
            {"raw": None, "pad": models["finger"]},
            second_meta,
            second_events,
        ),
    ]


def test_table_has_the_union_of_keys_and_targets(session_paths, tmp_path, run_command):
    output = run_command("convert", *session_paths, tmp_path / "study.csv", "--poses")
    assert "take.mcap:raw was recorded with no model" in output
    columns = read_columns(tmp_path / "study.csv")
    assert columns["session"] == ["a/take.mcap"] * 4 + ["b/take.mcap"] * 2
    assert columns["stream"] == ["plane", "plane", "finger", "finger", "pad", "pad"]
    assert set(columns["frame_id"]) == {"rig"}
    assert columns["participant"] == ["P1"] * 4 + ["P002"] * 2
    assert columns["glove"] == [""] * 4 + ["-5"] * 2
    assert columns["event"] == ["", "go", "", "go", "", "'=go again"]
    assert columns["event.size"] == ["", "3", "", "3", "", "large"]
    assert columns["event.offset"] == ["nan", "-2.0"] * 2 + ["nan"] * 2
    assert columns["event.hand"][-1] == "'@left"
    assert columns["tilt_x mean (rad)"] == ["0.25", "1.25"] + ["nan"] * 4
    assert columns["z mean (m)"] == ["nan"] * 2 + ["0.5", "1.5"] * 2
    assert columns["z truth (m)"] == ["nan"] * 2 + ["-1.0"] * 4


def test_npz_keeps_the_longer_text_of_a_later_session(session_paths, tmp_path):
    addresses = [f"{session_paths[0]}:plane", session_paths[1], session_paths[1]]
    convert(addresses, tmp_path / "study.npz", poses=True)
    arrays = np.load(tmp_path / "study.npz")
    assert arrays["participant"].tolist() == ["P1", "P1", "P002", "P002"]
    assert arrays["event"][-1] == "=go again"
    assert arrays["mean"][-1, arrays["names"].tolist().index("yaw")] == 2


def test_event_table_leaves_out_a_session_without_events(session_paths, tmp_path, caplog):
    no_events_path = write_session(tmp_path / "c.mcap", {"raw": None}, {})
    convert([no_events_path, *session_paths], tmp_path / "events.csv", events=True)
    assert "c.mcap holds no events" in caplog.text
    columns = read_columns(tmp_path / "events.csv")
    assert columns["session"] == ["a/take.mcap", "b/take.mcap"]
    assert columns["label"] == ["go", "'=go again"]
    assert columns["event.size"] == ["3", "large"]


def test_meta_key_never_replaces_a_column(tmp_path, models, run_command):
    meta = {"session": "2", "orientation": "portrait"}
    path = write_session(tmp_path / "a.mcap", {"plane": models["plane"]}, meta)
    convert(path, tmp_path / "a.csv", poses=True)
    columns = read_columns(tmp_path / "a.csv")
    values = [columns[name][0] for name in ("session", "session.file", "meta.orientation")]
    assert values == ["2", "a.mcap", "portrait"]
    assert json.loads(run_command("info", path, "--json"))["meta"] == meta


def test_target_in_another_unit_is_converted_or_kept_apart():
    axis = QuantityAxis("", TARGET_ARRAY_NAMES)
    axis.add_quantities({"names": ["x", "y"], "units": ["m", "m"]})
    indices, factors = axis.add_quantities({"names": ["y", "x"], "units": ["mm", "px"]})
    assert indices == [1, 2]
    np.testing.assert_allclose(factors, [1e-3, 1])
    assert axis.get_metadata() == {"names": ("x", "y", "x"), "units": ("m", "m", "px")}


def test_memory_does_not_grow_with_the_session_count(tmp_path, models):
    streams = {"plane": models["plane"]}
    paths = [write_session(tmp_path / f"{index}.mcap", streams, {}) for index in range(12)]
    peak_bytes = []
    for count in (3, 12):
        tracemalloc.start()
        convert(paths[:count], tmp_path / f"{count}.csv", poses=True)
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peak_bytes[1] < 1.2 * peak_bytes[0]


def test_session_is_not_taken_for_a_forgotten_output(session_paths, run_failing_command):
    error = run_failing_command("convert", *session_paths, "--poses", "--overwrite")
    assert "is a recorded session" in error
    arguments = ["convert", session_paths[0], *session_paths, "--poses", "--overwrite"]
    assert "several inputs" in run_failing_command(*arguments)


def test_stream_option_selects_a_stream_and_a_topic(session_paths, tmp_path, run_command):
    run_command("convert", session_paths[0], tmp_path / "a.csv", "--poses", "--stream", "plane")
    assert read_columns(tmp_path / "a.csv")["stream"] == ["plane"] * 2
    run_command("convert", session_paths[1], tmp_path / "bag.mcap", "--ros", "--stream", "raw")
    run_command("convert", tmp_path / "bag.mcap", tmp_path / "a.npz", "--stream", "/vlip/raw/frame")
    np.testing.assert_array_equal(np.load(tmp_path / "a.npz")["frames"], np.ones((2, 2)))
