"""What the viewer adds to the poses: events, scales, the camera and the note on simulation."""

from contextlib import closing
from unittest.mock import Mock

import numpy as np
import pytest

from vlip.drivers.messages import Frame, pack_frame, pack_message
from vlip.drivers.sessions.header import RecordedStream
from vlip.drivers.sessions.writer import SessionWriter
from vlip.pipeline.client.answer import Answer
from vlip.tools.viewer.outlines import select_outline
from vlip.tools.viewer.plots import compute_round_range
from vlip.tools.viewer.records import FrameRecord, Notification, read_file_records
from vlip.tools.viewer.sender import send_records
from vlip.tools.viewer.viewport import build_viewport

SECOND_NS = 10**9
NAMES = ("palm.x", "palm.y", "palm.z")


def build_answer(value):
    value = np.array(value, float)
    return Answer("a", 0, 0, "ok", NAMES, ("m",) * 3, 0.9, value, samples=value + np.eye(3) / 100)


def find_columns(recording, path):
    """Return the times in seconds and the first component of the one batch sent to `path`."""
    calls = [call.args for call in recording.send_columns.call_args_list]
    [(_, [times], [values, *_])] = [arguments for arguments in calls if arguments[0] == path]
    return times.as_arrow_array().cast(
        "int64"
    ).to_numpy() / 1e9, values.as_arrow_array().to_pylist()


def test_event_is_a_vertical_line_across_the_recent_values():
    records = [FrameRecord("a", t * SECOND_NS, None, build_answer([t, 0, 0])) for t in (5, 6, 7)]
    event = Notification("event", {"t": 7.5 * SECOND_NS, "label": "go"})
    recording = Mock()
    send_records(recording, [*records, event, event], is_live=False)
    times_s, values = find_columns(recording, "stream0/targets/0/event")
    np.testing.assert_allclose(times_s, 2.5, atol=1e-5)
    np.testing.assert_array_equal(values, [[5], [7], [np.nan]])


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([-0.035, np.nan, 0.075], (-0.035, 0.1)),
        ([-27, 27], (-30, 30)),
        ([0.01, 0.09], (0, 0.1)),
        ([0, 0], (0, 1)),
        ([np.nan, np.inf], (np.nan, np.nan)),
    ],
)
def test_range_holds_two_axis_labels(values, expected):
    np.testing.assert_allclose(compute_round_range(np.array(values, float)), expected)


@pytest.mark.parametrize("is_simulated", [False, True])
def test_status_says_whether_a_file_is_simulated(soli_recording, tmp_path, is_simulated):
    metadata = {"source": soli_recording["source"]} if is_simulated else {}
    np.savez(tmp_path / "a.npz", frames=soli_recording["frames"][:2], **metadata)
    recording = Mock()
    records = read_file_records(str(tmp_path / "a.npz"), "soli", None, None, None)
    send_records(recording, records, is_live=False)
    _, [[text], _] = find_columns(recording, "stream0/status")
    assert ("SIMULATED" in text) == is_simulated


def test_stream_without_frames_is_read_to_its_last_pose(tmp_path):
    path = tmp_path / "rig.mcap"
    streams = dict.fromkeys(["raw", "fused"], RecordedStream(settings={}, model=None))
    with path.open("wb") as file, closing(SessionWriter(file, streams, is_rig=True)) as writer:
        for seq in range(3):
            pose = {"names": ["x"], "units": ["m"], "value": [seq]}
            fields = {"status": "ok", "source": "sim", "frame_id": "rig"}
            writer.write(b"pose/fused", pack_message(seq, seq, **pose, **fields))
            uncertainty = pack_message(seq, seq, level=0.9, covariance=None, novelty=0)
            writer.write(b"uncertainty/fused", uncertainty)
            writer.write(b"truth/fused", pack_message(seq, seq, **pose))
            writer.write(b"frame/raw", pack_frame(Frame(seq, seq, np.ones(2))))
    records = read_file_records(str(path), None, None, None, None)
    fused = [record for record in records if record.stream == "fused"]
    assert [(record.t, record.answer["x"], *record.truth) for record in fused] == [
        (seq,) * 3 for seq in range(3)
    ]
    assert all(record.is_simulated and record.is_in_rig_frame for record in fused)


def test_poses_are_drawn_after_a_first_frame_without_one():
    records = [FrameRecord("a", t, np.ones(2), build_answer([t, 0, 0])) for t in range(3)]
    recording = Mock()
    send_records(recording, [records[0]._replace(answer=None), *records[1:]], is_live=False)
    _, rows = find_columns(recording, "stream0/targets/0/pose")
    assert [row[-1] for row in rows] == [1, 2]


def test_camera_faces_a_pose_that_is_far_from_the_origin_of_a_rig():
    viewport = build_viewport(select_outline(NAMES), build_answer([3, 2, 1]), is_in_rig_frame=True)
    np.testing.assert_allclose(viewport.camera_target, [3, 2, 1], atol=0.01)


def test_fusion_shows_the_status_of_its_members_and_no_frame():
    health = {"t": 0, "rate": 25, "driver": "running", "latency_ms": {"p50": None}}
    health |= {"skipped": 0, "lost": 0, "invalid": 0, "streams": {"left": "absent"}}
    record = FrameRecord("a", 0, np.ones((1, 3), int), build_answer([0, 0, 0]))
    recording = Mock()
    records = [record, Notification("health/a", health), record._replace(t=SECOND_NS)]
    send_records(recording, records, is_live=False)
    _, [_, [text]] = find_columns(recording, "stream0/status")
    assert "from left: absent" in text
    [blueprint] = recording.send_blueprint.call_args.args
    sidebar = blueprint.root_container.contents[0]
    assert sidebar.contents[0].name == "Status"
