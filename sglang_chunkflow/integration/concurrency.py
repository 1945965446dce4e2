"""Runs several requests at once, so that their steps share each fetch.

Each is a coroutine that runs SGLang's own event loop for one dispatch, and waits before each of
its steps. Encoding and decoding run in turn, between steps. Ranks vote on whatever they may see
differently, so that all switch between their coroutines alike.
"""

import contextvars
import gc
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from copy import copy, deepcopy
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from greenlet import GreenletExit, getcurrent, greenlet

from sglang_chunkflow.errors import says_out_of_memory
from sglang_chunkflow.integration import replica, request_fields
from sglang_chunkflow.integration.guidance import GuidedStep, run_together
from sglang_chunkflow.runtime.lockstep import OuterState
from sglang_chunkflow.runtime.request import RequestState
from sglang_chunkflow.runtime.streamer import Streamer

if TYPE_CHECKING:
    from sglang_chunkflow.integration.worker import Worker

logger = logging.getLogger(__name__)

# SGLang turns the collector off while any request runs, which under load is for good.
_COLLECT_EVERY_S = 30
# What SGLang's `ComponentResidencyManager` keeps of the running request.
_COMPONENT_STATE = (
    "state",
    "_active_use",
    "_active_use_module",
    "_current_use_index",
    "_prefetched_use_keys",
    "_uses_seen",
    "_modules_seen",
)


@dataclass(eq=False)
class _Dispatch:
    """One turn of SGLang's event loop: a request, a merged batch of them, or a control call."""

    coroutine: greenlet
    has_items: bool = False
    # What another must have in common with it. `None` if it runs alone.
    settings: object = None
    request: RequestState | None = None
    # The step that it waits to run. Without one, it waits for the others to end.
    step: GuidedStep | None = None
    # Its passes' outputs, once they have run among others'.
    outputs: list[Any] = field(default_factory=list)


class Dispatcher:
    """The requests in flight on one rank, oldest first. The oldest always takes the next step."""

    def __init__(self, worker: "Worker", streamer: Streamer, scheduler: Any) -> None:
        self._worker, self._streamer, self._scheduler = worker, streamer, scheduler
        self._pipeline = scheduler.worker.pipeline
        self._waiting: list[_Dispatch] = []
        self._current = _Dispatch(getcurrent())
        self._driver, self._outer_state = getcurrent(), OuterState(streamer.device)
        # Those whose step is about to run together, and whether such a step has failed.
        self._sharing: list[_Dispatch] = []
        self._is_in_turn = False
        self._collected_at = 0.0

    def run(self, event_loop: Callable[[], None]) -> None:
        """Until the server shuts down, which like any control call waits for all before it."""
        while self._scheduler._running:
            if not self._waiting:
                self._is_in_turn, self._collected_at = False, time.monotonic()
                self._start(event_loop)
            elif not (self._may_have_news() and self._start(event_loop)):
                self._step()

    # What a dispatch's hooks call

    def take(self, next_batch: Callable[[], Any]) -> Any:
        """Its items. It ends here once it has had some, or if none may join the others."""
        dispatch, queue = self._current, self._scheduler.waiting_queue
        if dispatch.has_items or (self._waiting and not self._all_admit(queue)):
            raise GreenletExit
        with self._without_delay() if self._waiting else nullcontext():
            items = next_batch()
        if items:
            dispatch.has_items, dispatch.settings = True, request_fields.settings_of(items[0][1])
        elif self._waiting:
            raise GreenletExit
        return items

    def begin_request(self, requests: Sequence[Any]) -> None:
        """Once the streamer has begun it."""
        if not (others := [each for each in self._waiting if each is not self._current]):
            return
        for dispatch in others:
            assert dispatch.request is not None
            dispatch.request.had_company = self._streamer.request.had_company = True
        for request in requests:  # SGLang would lend it the one that another is using.
            with torch.inference_mode():
                request.scheduler = deepcopy(self._pipeline.modules["scheduler"])

    def predict(self, step: GuidedStep) -> Any:
        dispatch = self._current
        if dispatch.settings is None:
            return step.run_alone()
        self._wait(step)
        sharing, self._sharing = self._sharing, []
        try:
            if sharing[1:]:
                self._run_together(sharing)
            if dispatch.outputs:
                return step.combine(dispatch.outputs)
            if step.request.had_company:
                self._restore_model()
            return step.run_alone()
        finally:
            dispatch.outputs, dispatch.step = [], None

    def wait_until_alone(self) -> None:
        """Any others that remain have failed too, and hold nothing."""
        if self._waiting:
            self._wait(None)

    # The driver

    def _start(self, event_loop: Callable[[], None]) -> bool:
        """Whether a request has joined."""
        dispatch = _Dispatch(greenlet(event_loop))
        dispatch.coroutine.gr_context = contextvars.copy_context()
        self._switch(dispatch)
        return dispatch in self._waiting

    def _step(self) -> None:
        first = next((each for each in self._waiting if each.step), self._waiting[0])
        sharing = self._sharers_of(first)
        if self._waiting[1:]:
            shares = replica.votes([each in sharing for each in self._waiting])
            sharing = [d for d, share in zip(self._waiting, shares, strict=True) if share == 1]
        self._sharing = sharing if first.step else []
        self._switch(first)
        for dispatch in sharing[1:]:
            if dispatch.outputs:
                self._switch(dispatch)
        if time.monotonic() - self._collected_at > _COLLECT_EVERY_S and self._waiting[1:]:
            gc.collect()
            self._collected_at = time.monotonic()

    def _switch(self, dispatch: _Dispatch) -> None:
        self._current = dispatch
        dispatch.coroutine.switch()
        if dispatch.coroutine.dead:
            self._waiting = [other for other in self._waiting if other is not dispatch]
        elif dispatch not in self._waiting:
            self._waiting.append(dispatch)

    def _sharers_of(self, first: _Dispatch) -> list[_Dispatch]:
        if first.step is None or self._is_in_turn:
            return [first]
        return [each for each in self._waiting if each is first or first.step.suits(each.step)]

    def _may_have_news(self) -> bool:
        """It is asked before every step, so it must be quick."""
        if queue := self._scheduler.waiting_queue:
            return self._all_admit(queue)
        with self._scheduler._socket_lock:
            socket = self._scheduler.receiver  # Only the first rank has one.
            has_news = socket is not None and bool(socket.poll(0))
        return replica.votes([has_news])[0] > 0

    def _all_admit(self, queue: Sequence[Any]) -> bool:
        """Only the head of the queue is asked about, so that none is overtaken."""
        return replica.votes([bool(queue) and self._admits(queue[0][1])])[0] == 1

    def _admits(self, request: Any) -> bool:
        first, streamer = self._waiting[0], self._streamer
        if first.step is None or not first.step.may_share or self._is_in_turn:
            return False
        # It would start on Wan2.2's first expert, and wait for those that have gone on.
        if first.step.model is not self._pipeline.modules["transformer"]:
            return False
        if self._sharers_of(first) != self._waiting:
            return False
        if first.settings != request_fields.settings_of(request):
            return False
        running = [each.step.pixels for each in self._waiting if each.step]
        queued = [item[1] for item in self._scheduler.waiting_queue]
        head = request_fields.head_of(queued, self._worker.server_args.batching_max_size)
        return streamer.admits(running, head)

    # Inside a dispatch

    def _wait(self, step: GuidedStep | None) -> None:
        dispatch = self._current
        dispatch.step, dispatch.request = step, self._streamer.request
        with self._set_aside():
            self._driver.switch()
        self._streamer.request = dispatch.request

    @contextmanager
    def _set_aside(self) -> Iterator[None]:
        worker, components = self._worker, self._pipeline.executor.component_residency_manager
        with ExitStack() as stack:
            own = {name: _own(getattr(components, name)) for name in _COMPONENT_STATE}
            stack.callback(vars(components).update, own)
            if worker.meter:
                stack.callback(vars(worker.meter).update, dict(vars(worker.meter)))
            stack.enter_context(worker.steps.set_aside())
            stack.enter_context(self._outer_state.restored())
            yield

    @contextmanager
    def _without_delay(self) -> Iterator[None]:
        """SGLang's wait for a fuller batch would end at different steps on different ranks."""
        scheduler = self._scheduler
        delay_s, scheduler._batching_delay_s = scheduler._batching_delay_s, 0
        try:
            yield
        finally:
            scheduler._batching_delay_s = delay_s

    def _restore_model(self) -> None:
        """A request that ended may have parked the DiT's other weights on the host."""
        components = self._pipeline.executor.component_residency_manager
        components.ensure_ready(components._active_use, components._active_use_module)

    @contextmanager
    def _sharing_on_every_rank(self) -> Iterator[None]:
        with replica.one_outcome():
            self._restore_model()
            yield

    def _run_together(self, sharing: Sequence[_Dispatch]) -> None:
        """A pass changes nothing, so after a failure each can run its own, and meet its own."""
        steps = [each.step for each in sharing if each.step]
        try:
            outputs = run_together(self._streamer, steps, self._sharing_on_every_rank())
        except Exception as error:
            self._is_in_turn = True
            if says_out_of_memory(str(error)):
                self._streamer.planner.admission.note_no_room(sum(step.pixels for step in steps))
            logger.warning(
                "ChunkFlow runs %d requests in turn, as they failed together: %s", len(steps), error
            )
        else:
            for dispatch, own in zip(sharing, outputs, strict=True):
                dispatch.outputs = own
            return
        gc.collect()  # A traceback is a cycle, and holds their activations.


def _own(value: object) -> object:
    """SGLang empties its containers in place."""
    return copy(value) if isinstance(value, dict | set) else value


def start(worker: "Worker", streamer: Streamer, scheduler: Any) -> Dispatcher | None:
    """`None` where requests run in turn."""
    wanted = streamer.settings.concurrency
    if wanted == 1:
        return None
    if obstacle := request_fields.obstacle(worker, scheduler.worker.pipeline):
        level = logging.INFO if wanted is None else logging.WARNING
        logger.log(level, "ChunkFlow runs requests in turn, as %s.", obstacle)
        return None
    return Dispatcher(worker, streamer, scheduler)
