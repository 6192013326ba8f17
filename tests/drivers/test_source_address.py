"""Parsing source strings into typed addresses."""

from pathlib import Path

import pytest

from vlip.drivers.source_address import (
    DeviceAddress,
    FileAddress,
    SimulatorAddress,
    ZmqAddress,
    parse_source,
    split_session_address,
)

ENDPOINT = "tcp://127.0.0.1:5571"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("sim", SimulatorAddress()),
        ("SIM", SimulatorAddress()),
        (f"zmq:{ENDPOINT}", ZmqAddress(ENDPOINT)),
        (ENDPOINT, ZmqAddress(ENDPOINT)),
        (f"ZMQ:{ENDPOINT}?stream=Left&keys=a+b", ZmqAddress(ENDPOINT, "Left", Path("a+b"))),
        ("rig.MCAP:left", FileAddress(Path("rig.MCAP"), "left")),
        ("simulated.npz", FileAddress(Path("simulated.npz"))),
        ("ifx.npz", FileAddress(Path("ifx.npz"))),
        ("C://data/frames.npz", FileAddress(Path("C://data/frames.npz"))),
        (Path("sim"), FileAddress(Path("sim"))),
    ],
)
def test_parse_source_returns_typed_address(text, expected):
    assert parse_source(text) == expected


@pytest.mark.parametrize(
    ("text", "scheme", "location", "options"),
    [
        ("Serial:COM3?Protocol=lines", "serial", "COM3", {"protocol": "lines"}),
        ("serial:///dev/ttyACM0", "serial", "/dev/ttyACM0", {}),
        ("LSL:Left:Hand?shape=", "lsl", "Left:Hand", {"shape": ""}),
        ("IFX", "ifx", "", {}),
        ("ifx?uuid=AB", "ifx", "", {"uuid": "AB"}),
    ],
)
def test_parse_source_splits_device_address(text, scheme, location, options):
    assert parse_source(text) == DeviceAddress(text, scheme, location, options)


def test_parse_source_rejects_unknown_zmq_option():
    with pytest.raises(ValueError, match="zmq: has no option 'topic'; use stream, keys"):
        parse_source(f"zmq:{ENDPOINT}?topic=frame")


def test_existing_file_takes_precedence_over_stream_suffix(tmp_path):
    path = tmp_path / "rig.mcap:left"
    assert parse_source(path).is_session
    path.touch()
    assert parse_source(path) == FileAddress(path)


def test_session_address_may_name_several_streams():
    path, names = split_session_address("rig.mcap:left,right")
    assert (path.name, names) == ("rig.mcap", "left,right")
