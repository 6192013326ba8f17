"""Heads that judge a frame after its posterior is known: presence, anomalies and novelty."""
