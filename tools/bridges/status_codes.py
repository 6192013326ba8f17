"""The numbers that stand for statuses in protocols that carry only numbers."""

from vlip.pipeline.inference.frame_status import Status

# A status is sent as its index here, so `docs/bridges.md` depends on the order.
STATUSES = (Status.OK, Status.WARMING, Status.UNFAMILIAR, Status.ABSENT, Status.INVALID)
