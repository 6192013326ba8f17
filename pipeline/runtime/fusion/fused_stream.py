"""A stream whose answers combine the posteriors of other streams."""

import time
from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Any, override

from vlip.drivers.messages import RIG_FRAME_ID, Frame, MessagePacker, compute_sensor_time
from vlip.pipeline.inference.frame_status import Status
from vlip.pipeline.inference.fusion.fuser import MemberAnswer
from vlip.pipeline.runtime.fusion.frame_input import MISSING_SEQ
from vlip.pipeline.runtime.fusion.planning import create_fuser
from vlip.pipeline.runtime.input import Input
from vlip.pipeline.runtime.output import Output
from vlip.pipeline.runtime.stream import SnapshotCallback, Stream, list_rows
from vlip.pipeline.runtime.stream_plan import StreamPlan

MAX_HISTORY_LENGTH = 2048  # more than a member can answer before its fusion's next turn
SIMULTANEOUS_AGE_NS = 5_000_000


class FusedStream(Stream):
    """Answers each frame from the answers of the `members` that the frame's `data` list.

    A recording holds those lists, so a replay fuses the same answers.
    """

    def __init__(
        self,
        plan: StreamPlan,
        input: Input,
        output: Output,
        on_snapshot: SnapshotCallback,
        members: Sequence[Stream],
    ) -> None:
        super().__init__(plan, input, None, output, on_snapshot)
        assert plan.spec
        self._fuser = create_fuser(plan, {member.name: member.plan for member in members})
        self._members = members
        self._rate_hz = plan.spec.frame_spec.rate_hz
        self._histories = [
            deque[tuple[int, MemberAnswer]](maxlen=MAX_HISTORY_LENGTH) for _ in members
        ]
        self._answers: dict[int, MemberAnswer] = {}
        self._conflict = ""
        calibration_origins = set()
        for index, member in enumerate(members):
            assert member.node and member.result_publisher
            member.result_publisher.keeps_payloads = True
            member.observers.append(partial(self._store_answer, index))
            calibration_origins.add(member.node.model.calibration.calibrated_on)
        self._pose_packer = MessagePacker(source=plan.origin, frame_id=RIG_FRAME_ID)
        self._uncertainty_packer = MessagePacker(
            level=plan.settings.level,
            calibrated_on=max(calibration_origins),  # `simulation` if any member's is
        )
        self._samples_packer = MessagePacker()

    @override
    def finish_frame(self) -> None:
        frame = self.frame
        fuser = self._fuser
        output = self.output
        self._answers = self._find_answers(frame)
        fuser.update(
            self._answers, compute_sensor_time(frame, self.plan.stamp_speed, self._rate_hz)
        )
        output.send("pose", self._pose_packer.pack(frame.seq, frame.t, fuser.pose))
        output.send(
            "uncertainty", self._uncertainty_packer.pack(frame.seq, frame.t, fuser.uncertainty)
        )
        if output.is_needed("samples"):
            payload = fuser.build_samples_payload(frame.seq)
            output.send("samples", self._samples_packer.pack(frame.seq, frame.t, payload))
        if conflict := fuser.agreement.conflict:
            names = " and ".join(self._members[index].name for index in conflict)
            self._conflict = f"{names} contradict each other; check their position and orientation"
        self._complete_frame(fuser.pose["status"] == Status.INVALID, time.perf_counter())

    @override
    def _build_extra_health(self) -> dict[str, Any]:
        statuses = {
            member.name: self._answers[index].pose["status"] if index in self._answers else "silent"
            for index, member in enumerate(self._members)
        }
        fields = {"streams": statuses, "correlation": self._fuser.agreement.correlation}
        if self._conflict and not self.failure:
            fields["detail"] = self._conflict
        self._conflict = ""
        return fields

    @override
    def _describe_status(self) -> str:
        pose = self._fuser.pose
        return f"{pose['status']}: {pose['reason']}" if "reason" in pose else pose["status"]

    @override
    def _list_rows(self) -> list[tuple[float, float, float]]:
        return list_rows(self._fuser.pose, self._fuser.uncertainty)

    def _store_answer(self, index: int, frame: Frame, truth: bytes | None) -> None:
        publisher = self._members[index].result_publisher
        assert publisher
        uncertainty = publisher.uncertainty
        if uncertainty["covariance"] is not None:  # it may be a view of the executor's buffer
            uncertainty = uncertainty | {"covariance": uncertainty["covariance"].copy()}
        self._histories[index].append((frame.t, MemberAnswer(publisher.pose, uncertainty)))

    def _find_answers(self, frame: Frame) -> dict[int, MemberAnswer]:
        """Return the answers that `frame` lists, and discard the older ones."""
        answers = {}
        rows = [] if frame.data is None else frame.data.tolist()
        for index, (history, (seq, t, age_ns)) in enumerate(
            zip(self._histories, rows, strict=False)
        ):
            while history and history[0][0] < t:
                history.popleft()
            if seq != MISSING_SEQ and history and history[0][0] == t:
                is_simultaneous = abs(age_ns) <= SIMULTANEOUS_AGE_NS
                answers[index] = history[0][1]._replace(
                    age_s=age_ns / 1e9, is_simultaneous=is_simultaneous
                )
        return answers
