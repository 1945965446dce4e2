"""A request's steps: their timings go to each turn's sizer, and add up to a breakdown."""

from collections import deque
from dataclasses import dataclass

from sglang_chunkflow.device import readiness
from sglang_chunkflow.fetch.copy_stream import CopyStream
from sglang_chunkflow.fetch.trace import TracedStep
from sglang_chunkflow.planning.forecast import Rates, StepTimes, forecast_ms
from sglang_chunkflow.planning.residency import Plan
from sglang_chunkflow.planning.residency_search import ResidencySearch
from sglang_chunkflow.runtime import accounts
from sglang_chunkflow.stats import Breakdown


@dataclass(frozen=True)
class Lesson:
    """What a typical step ran under, and who wants to know how it went."""

    sizer: ResidencySearch
    plan: Plan
    passes: int


class StepTimer:
    def __init__(self, link: CopyStream) -> None:
        self.link_bytes_per_s = readiness.GUESSED_LINK_BYTES_PER_S
        self._link, self._device, self._trace = link, link.device, link.trace
        self._rates: Rates | None = None
        self._unread: deque[tuple[TracedStep, Lesson | None]] = deque()
        self._times: list[StepTimes] = []
        self._sent_before = 0
        self._predicted_ms: float | None = None
        self._last: Breakdown | None = None
        self._shown_step: TracedStep | None = None

    def begin_request(self) -> None:
        self._trace.clear()
        self._unread.clear()
        self._times, self._predicted_ms, self._sent_before = [], None, self._link.sent_bytes

    def predict(self, sizer: ResidencySearch, plan: Plan) -> None:
        """Only from steps that have run before the plan does."""
        self._predicted_ms = forecast_ms(plan, sizer.latest_rates) if sizer.latest_rates else None

    def end_step(self, lesson: Lesson | None) -> None:
        if step := self._trace.end_step():
            self._unread.append((step, lesson))

    def read_finished(self) -> None:
        while self._unread and accounts.has_finished(self._device, self._unread[0][0]):
            self._read_one()

    def end_request(self) -> Breakdown | None:
        """Waits for the device. `None` if no step ran."""
        while self._unread:
            self._read_one()
        steps, sent = self._trace.steps, self._link.sent_bytes - self._sent_before
        if not steps:
            return None
        self._last = accounts.breakdown(steps, self._times, sent, self.link_bytes_per_s)
        self._last.predicted_step_ms = self._predicted_ms
        self._shown_step = [step for step in steps if step.marks is not None][-1]
        return self._last

    def last_request(self, *, timeline: bool = True) -> Breakdown | None:
        """With its timeline, which is read only when somebody asks."""
        if timeline and self._last and self._shown_step:
            self._last.timeline = accounts.timeline(self._device, self._shown_step)
            self._shown_step = None
        return self._last

    def _read_one(self) -> None:
        step, lesson = self._unread.popleft()
        times = accounts.step_times(self._device, step)
        self._times.append(times)
        if step.marks is None:
            return
        rates = self._rates or Rates(self.link_bytes_per_s / 1e3)
        self._rates = rates = rates.with_speeds_of(times)
        if lesson:
            lesson.sizer.learn(lesson.plan, times, rates.with_work_of(times, lesson.passes))
