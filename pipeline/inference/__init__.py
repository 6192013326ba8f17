"""From frames to calibrated posteriors, with no sockets and no clock."""
