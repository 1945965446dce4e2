"""The gate holds copies during a pause, and never hangs."""

import ctypes
import os
import subprocess
import sys
import time

import psutil
import pytest
import torch
from support import toy

from sglang_chunkflow.device.cpu import CpuDevice
from sglang_chunkflow.fetch.copies import Copy
from sglang_chunkflow.fetch.copy_stream import CopyStream
from sglang_chunkflow.fetch.gate import Gate

# With one hardware queue, work may run in the order in which it was enqueued.
ONE_QUEUE = os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS") == "1"


class Rig:
    def __init__(self, device, patience_s):
        device.gate_patience_s = patience_s
        self.device, self.gate = device, Gate(device)
        self.copies = CopyStream(device, self.gate, chunk_bytes=4096)
        weight = toy.parameter(torch.full((64 * 1024,), 7, dtype=torch.uint8))
        block = toy.host({"w": weight}, device)
        self.copy = Copy(block.stored[0].source, 0, block.nbytes, layout=None, segment_at=0)
        self.target = self.copies.allocate(block.nbytes).zero_()
        with self.gate.pause():  # The copy stream learns of a gate at its first use.
            toy.dawdle(device, self.copies.stream, 0)
        toy.synchronize(device)

    def send_late(self):
        """Enqueues copies that reach the gate only once the next pause has begun."""
        if isinstance(self.device, CpuDevice):
            pauses = self.gate.pauses
            self.copies.stream.submit(lambda: None, lambda: self.gate.pauses > pauses)
        toy.dawdle(self.device, self.copies.stream, 100)
        self.copies.send(0, self.copy, self.target, 0)
        self.sent = self.copies.stream.record()

    def copies_are_held(self):
        if isinstance(self.device, CpuDevice):
            while self.device._run_one():
                pass
            return not self.sent.done
        time.sleep(0.3)
        return not self.sent.query()

    def copies_arrive(self):
        toy.synchronize(self.device)
        return bool((self.target == 7).all())


@pytest.fixture
def patient(make_device):
    return Rig(make_device(), patience_s=20)


@pytest.fixture
def impatient(make_device):
    return Rig(make_device(), patience_s=0.25)


def test_pause_holds_copies_until_it_ends(patient):
    patient.send_late()
    with patient.gate.pause():
        assert patient.copies_are_held() or ONE_QUEUE
    assert patient.copies_arrive()
    assert (patient.gate.pauses, patient.gate.escapes) == (2, 0)


def test_exception_inside_a_collective_opens_the_gate(patient):
    patient.send_late()
    with pytest.raises(RuntimeError, match="collective failed"), patient.gate.pause():
        raise RuntimeError("collective failed")
    assert patient.copies_arrive()
    assert patient.gate.escapes == 0


def test_nested_pauses_end_with_the_outermost(patient):
    patient.send_late()
    with patient.gate.pause():
        with patient.gate.pause():
            pass
        assert patient.copies_are_held() or ONE_QUEUE
    assert patient.copies_arrive()
    assert (patient.gate.pauses, patient.gate.escapes) == (2, 0)


def test_another_streams_pause_does_not_open_the_gate(patient):
    device = patient.device
    is_cpu = isinstance(device, CpuDevice)
    side = (
        device.on_stream(device.new_stream()) if is_cpu else torch.cuda.stream(torch.cuda.Stream())
    )
    patient.send_late()
    with patient.gate.pause():
        with side, patient.gate.pause():
            pass
        assert patient.copies_are_held() or ONE_QUEUE
    assert patient.copies_arrive()
    assert patient.gate.escapes == 0


def test_synchronising_the_device_inside_a_pause_escapes(impatient):
    impatient.send_late()
    with impatient.gate.pause():
        assert impatient.copies_arrive()
    assert impatient.gate.escapes == 1 or ONE_QUEUE


def test_watchdog_is_replaced_when_it_dies(impatient):
    impatient.gate._watchdog.kill()
    impatient.gate._watchdog.wait()
    impatient.send_late()
    with impatient.gate.pause():
        assert impatient.copies_arrive()


def test_watchdog_needs_no_gil():
    rig = Rig(CpuDevice(), patience_s=0.05)
    with rig.gate.pause():
        ctypes.PyDLL(None).sleep(2)
        assert rig.gate.escapes == 1


def test_watchdog_ends_with_a_killed_owner():
    script = (
        "from sglang_chunkflow.device.cpu import CpuDevice\n"
        "from sglang_chunkflow.fetch.gate import Gate\n"
        "gate = Gate(CpuDevice()); print(gate._watchdog.pid, flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as owner:
        watchdog = psutil.Process(int(owner.stdout.readline()))
        assert watchdog.is_running()
        owner.kill()
        assert owner.stdout.read() == b""  # The watchdog shares the pipe, so it has ended too.


def free_the_cache():
    torch.empty(256 << 20, dtype=torch.uint8, device="cuda")
    torch.cuda.empty_cache()


def synchronise_holding_the_gil():
    assert ctypes.PyDLL("libcuda.so.1").cuCtxSynchronize() == 0


def load_a_new_kernel():
    torch.rand(9, device="cuda").erfinv()


@pytest.mark.gpu
@pytest.mark.parametrize("block", [free_the_cache, synchronise_holding_the_gil, load_a_new_kernel])
def test_hidden_synchronisation_inside_a_pause_ends(block):
    from sglang_chunkflow.device.cuda import CudaDevice

    rig = Rig(CudaDevice(), patience_s=0.25)
    rig.send_late()
    with rig.gate.pause():
        block()
    assert rig.copies_arrive()


@pytest.mark.gpu
def test_all_of_it_with_one_hardware_queue():
    ordering = __file__.replace("test_gate", "test_ordering")
    selection = "(cuda or hidden) and not one_hardware_queue"
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", __file__, ordering, "-k", selection],
        env={**os.environ, "CUDA_DEVICE_MAX_CONNECTIONS": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stdout
    assert "13 passed" in result.stdout
