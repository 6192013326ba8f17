"""Forwarding answers to Open Sound Control (OSC), Lab Streaming Layer (LSL) and ROS 2."""

from vlip.tools.bridges.forwarding import bridge
from vlip.tools.bridges.lsl import LslSink
from vlip.tools.bridges.osc import OscSink, parse_ranges

__all__ = ["LslSink", "OscSink", "bridge", "parse_ranges"]
