"""The configuration of liblsl. One test runs `lsl_namespace_cases.py` in a network namespace."""

from configparser import ConfigParser
from pathlib import Path
from unittest.mock import Mock

import pytest
from network_namespace import run_tests_in_namespace

from vlip.drivers.devices import lsl

LAB_CONFIG = """; Salle d'expérience
[ports]
BasePort = 17000
[multicast]
ResolveScope = site
AddressesOverride = {224.0.0.183}
[lab]
KnownPeers = {192.0.2.7, localhost, eeg.invalid, 127.0.0.2}
  SessionID = 50%-room
"""


@pytest.fixture(autouse=True)
def isolate_config(tmp_path, monkeypatch):
    """Hide the user's own `lsl_api.cfg`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("LSLAPICFG", raising=False)


def build_config(allow_network):
    parser = ConfigParser(interpolation=None)
    parser.read_string(lsl.build_config_text(allow_network))
    return parser


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252"])
def test_network_scope_keeps_the_lab_configuration(encoding):
    Path("lsl_api.cfg").write_text(LAB_CONFIG, encoding, newline="\r\n")
    config = build_config(allow_network=True)
    assert config["lab"]["SessionID"] == "50%-room"
    assert config["lab"]["KnownPeers"] == "{192.0.2.7, localhost, eeg.invalid, 127.0.0.2}"
    assert config["multicast"]["AddressesOverride"] == "{224.0.0.183}"


def test_machine_scope_keeps_the_session_and_queries_loopback_only():
    Path("lsl_api.cfg").write_text(LAB_CONFIG + "[log]\nlevel = 99\n", "utf-8")
    config = build_config(allow_network=False)
    assert config["lab"]["SessionID"] == "50%-room"
    assert config["lab"]["KnownPeers"] == "{localhost, 127.0.0.2}"
    assert config["ports"]["BasePort"] == "17000"
    assert config["multicast"]["ResolveScope"] == "machine"
    assert "AddressesOverride" not in config["multicast"]
    assert config["log"]["level"] == "-3"


def test_configuration_files_have_the_precedence_of_liblsl(monkeypatch):
    monkeypatch.setenv("LSLAPICFG", "named.cfg")
    Path("lsl_api").mkdir()
    for name in ("lsl_api/lsl_api.cfg", "lsl_api.cfg", "named.cfg"):
        Path(name).write_text(f"[lab]\nSessionID = {name}\n")
        assert build_config(allow_network=False)["lab"]["SessionID"] == name


def test_malformed_configuration_is_named():
    Path("lsl_api.cfg").write_text("[lab]\nSessionID: room\n")
    with pytest.raises(ValueError, match=r"lsl_api\.cfg' \[line 2\]"):
        lsl.build_config_text(allow_network=False)


def test_missing_stream_names_the_session_and_the_remote_peers(monkeypatch):
    Path("lsl_api.cfg").write_text(LAB_CONFIG, "utf-8")
    pylsl = Mock(resolve_byprop=Mock(return_value=[]))
    monkeypatch.setattr(lsl, "import_pylsl", lambda allow_network: pylsl)
    with pytest.raises(OSError, match=r"50%-room.*scope=network.*192\.0\.2\.7, eeg\.invalid"):
        next(lsl.read_lsl("Grid", None, allow_network=False, wait_for_device=False))


@pytest.mark.slow
def test_bridge_and_source_in_a_network_namespace():
    run_tests_in_namespace(Path(__file__).with_name("lsl_namespace_cases.py"))
