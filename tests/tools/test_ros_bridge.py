"""The ROS bridge. One test runs `ros_namespace_cases.py`, which opens DDS sockets."""

from pathlib import Path

import pytest
from network_namespace import run_tests_in_namespace

from vlip.drivers.ros import publisher


@pytest.mark.parametrize("domain_id", ["233", "-1", "lab"])
def test_invalid_domain_is_named(monkeypatch, domain_id):
    monkeypatch.setenv("ROS_DOMAIN_ID", domain_id)
    with pytest.raises(ValueError, match=f"ROS_DOMAIN_ID must be .* 0 to 232; got '{domain_id}'"):
        publisher.read_domain_id()


def test_system_that_cannot_stay_on_loopback_needs_open(run_failing_command, monkeypatch):
    monkeypatch.setattr(publisher, "can_rebind_sockets", lambda: False)
    assert "no access control; pass --open" in run_failing_command("bridge", "--ros")


@pytest.mark.slow
def test_bridge_in_a_network_namespace():
    run_tests_in_namespace(Path(__file__).with_name("ros_namespace_cases.py"))
