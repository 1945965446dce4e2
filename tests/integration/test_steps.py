"""Steps are found in each shape of denoising loop that SGLang has, with its own contexts."""

import logging
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from greenlet import getcurrent
from sglang.multimodal_gen.runtime.managers.forward_context import set_forward_context
from sglang.multimodal_gen.runtime.utils.perf_logger import StageProfiler

from sglang_chunkflow.integration import guidance, steps
from sglang_chunkflow.integration.step_tracker import MAX_PASSES
from sglang_chunkflow.integration.worker import current_worker
from sglang_chunkflow.runtime.lockstep import Lockstep
from sglang_chunkflow.runtime.request import RequestSize


class Recorder:
    """Writes `(` and `)` for a step and `p` for a pass."""

    def __init__(self):
        self.text, self._outside = "", getcurrent()

    def begin_step(self):
        self.write("(" if getcurrent() is self._outside else "!")

    def end_step(self):
        self.write(")" if getcurrent() is self._outside else "!")

    def write(self, letter):
        self.text += letter


@pytest.fixture
def stage(worker, monkeypatch):
    """`run` takes a loop, and gives what was recorded once the streamer has proved to agree."""
    toy, recorder = worker(resident=0.0), Recorder()
    for name in ("begin_step", "end_step"):
        calls = getattr(recorder, name), getattr(toy.streamer, name)
        monkeypatch.setattr(toy.streamer, name, lambda calls=calls: [call() for call in calls])
    model, reference = toy.pair()
    steps.watch_blocks(current_worker(), [model])
    model.a[0].q.register_forward_hook(lambda *_: recorder.write("p"))
    one_pass, expected = toy.passes(model)[0], toy.plain(reference)[0]

    def run_pass():
        assert torch.equal(one_pass(), expected)

    def run(*loops):
        recorder.text = ""
        toy.streamer.begin_request(RequestSize(1))
        with torch.inference_mode():
            for loop in loops:
                steps.run_stage(loop, run_pass)
        assert toy.streamer.end_request().steps == recorder.text.count(")")
        return recorder.text

    return SimpleNamespace(run=run, model=model, streamer=toy.streamer, recorder=recorder)


def at(timestep, batch=None):
    return set_forward_context(timestep, None, batch)


def named(index):
    return StageProfiler(f"denoising_step_{index}", logging.getLogger(), None, record_as_step=True)


def context_for_each_pass(run_pass):
    """Cosmos3, with control guidance in its second step."""
    for step, passes in enumerate((2, 3, 1)):
        for _ in range(passes):
            with at(step):
                run_pass()


def context_for_each_step(run_pass):
    """FLUX.3."""
    for step in range(2):
        with at(step):
            run_pass(), run_pass()


def chunks(run_pass):
    """The causal loop, which runs each clean chunk once more to fill its cache."""
    for step in (0, 1, 0) * 2:
        with at(step):
            run_pass()


def one_context_and_a_scheduler(run_pass):
    """MAGI-2."""
    batch = SimpleNamespace(scheduler=SimpleNamespace(step_index=None))
    with at(0, batch):
        for step in range(3):
            run_pass(), run_pass()
            batch.scheduler.step_index = step + 1


def one_context(run_pass):
    """SANA-WM's realtime loop."""
    with at(7):
        for _ in range(MAX_PASSES + 2):
            run_pass()


def no_context(run_pass):
    """Sana-Video 2."""
    run_pass(), run_pass()


def timesteps_on_the_device(run_pass):
    for _ in range(2):
        with at(torch.empty((), device="meta")):  # Reading it would raise.
            run_pass()


def named_steps(run_pass):
    for step in range(2):
        with named(step):
            for timestep in range(2):
                with at(timestep):
                    run_pass()


def named_steps_among_other_passes(run_pass):
    """Wan-Animate runs its reference image first, and LongLive fills its cache in between."""
    for step in range(2):
        with at(0):
            run_pass()
        with named(step), at(step):
            run_pass()


@pytest.mark.parametrize(
    ("loop", "expected"),
    [
        (context_for_each_pass, "(pp)(ppp)(p)"),
        (context_for_each_step, "(pp)(pp)"),
        (chunks, "(p)(p)(pp)(p)(p)"),
        (one_context_and_a_scheduler, "(pp)(pp)(pp)"),
        (one_context, "(ppp)(p)(p)"),
        (no_context, "(p)(p)"),
        (timesteps_on_the_device, "(p)(p)"),
        (named_steps, "(pp)(pp)"),
        (named_steps_among_other_passes, "(pp)p(p)"),
    ],
)
def test_each_shape_of_loop(stage, loop, expected):
    assert stage.run(loop) == expected
    assert stage.run(named_steps, loop) == "(pp)(pp)" + expected


@pytest.mark.parametrize("is_named", [False, True])
def test_no_step_begins_or_ends_in_a_lockstep_coroutine(stage, monkeypatch, is_named):
    def in_lockstep(_, run_pass):
        lockstep = Lockstep(stage.streamer.device)
        with stage.streamer.guided(2, lockstep):
            lockstep.run([run_pass, run_pass])

    def loop(run_pass):
        for step in range(2):
            with named(step) if is_named else nullcontext():
                steps.predict_with_cfg(None, run_pass)

    monkeypatch.setattr(guidance, "predict_with_cfg", in_lockstep)
    assert stage.run(loop) == "(pp)(pp)"


@pytest.mark.parametrize("release", ["release_after_use", "release_all"])
def test_the_last_step_ends_before_the_dit_is_released(stage, release):
    def loop(run_pass):
        context_for_each_step(run_pass)
        for manager in stage.model.layerwise_offload_managers:
            getattr(manager, release)()
        stage.recorder.write("r")

    assert stage.run(loop) == "(pp)(pp)r"


@pytest.mark.parametrize("step", [named, at])
def test_the_streamer_never_hears_a_failed_step_end(stage, monkeypatch, step):
    """It would wait there for ranks that have gone on."""

    def failing(run_pass):
        try:
            with step(0):
                run_pass()
                raise ValueError("injected")
        finally:
            stage.model.layerwise_offload_managers[0].release_after_use()

    try:
        with monkeypatch.context() as patch:
            patch.setattr(stage.streamer, "end_step", lambda: pytest.fail("it has ended"))
            stage.run(failing)
    except ValueError:
        stage.streamer.fail_request(out_of_memory=False)
        # While the failure is being handled, as a second attempt may be.
        assert stage.run(context_for_each_step) == "(pp)(pp)"
    else:
        pytest.fail("it did not fail")
