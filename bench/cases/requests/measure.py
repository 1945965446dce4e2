"""Times one model's requests on its servers, which share the GPU and take turns."""

import argparse
import threading
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from cases.requests import store
from cases.requests.store import Case, Saved
from cases.requests.suite import Group, Machine, predict
from harness.arms import GPU_CAP, Setup, Spec, compile_kernels, turns
from harness.disk import disk_bytes_per_s
from harness.models import tiny_model
from harness.pool import Pool
from harness.watched import WatchedServer
from sglang_chunkflow.simulator.hardware import find_card
from sglang_chunkflow.tools.ab import sampling, subject
from sglang_chunkflow.tools.ab.comparison import OFF, new_report
from sglang_chunkflow.tools.ab.report import Kind
from sglang_chunkflow.tools.client import Request, Shape
from sglang_chunkflow.tools.models.write import write_model
from sglang_chunkflow.tools.plan.commands import stock_flags

_WATCH_EVERY_S, _QUIET_S = 0.25, 0.3


class PeakServer(WatchedServer):
    """Also notes its most host memory, since it started or since `forget_requests`."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.peak_host_bytes = 0
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        while self.process.returncode is None:
            nbytes = self.host_bytes(quick=True)
            self.peak_host_bytes = max(self.peak_host_bytes, nbytes)
            time.sleep(_WATCH_EVERY_S)

    def forget_requests(self) -> None:
        """A server that only took the next size would not have had their peaks."""
        self.peak_host_bytes = self.loading_peak_bytes

    def wait_for_disk(self) -> None:
        """`plan`'s times are for a server that has had time to read its residents back."""
        before = None
        while before != (before := self.read_bytes()):
            time.sleep(_QUIET_S)


def _arm(group: Group, request: Request, machine: Machine, cache: Path) -> tuple[Spec, Case]:
    """Stock gets the flags that `plan` gives for the request, and so a server for each share."""
    if machine.way == "stock":
        run = predict(group, request, machine, find_card("h100-sxm"))
        case = Case(machine, request, run.resident_share)
        kind: Kind = "stock" if run.resident_share < 1 else "resident"
        return Spec(kind, str(machine), (OFF, *stock_flags(run))), case
    flags = ["--chunkflow", f"--chunkflow-gpu-memory={machine.gpu_gib}GiB"]
    flags += [f"--chunkflow-cache-dir={cache}"]
    flags += [f"--chunkflow-host-memory={machine.weights_gib}GiB"] * bool(machine.weights_gib)
    return Spec("chunkflow", str(machine), tuple(flags)), Case(machine, request)


def _warm_up(case: Case, server: PeakServer) -> None:
    server.forget_requests()
    if case.machine.way == "stock":
        server.client.generate(replace(case.request, steps=1))
    else:
        case.unsettled = not sampling.warm_up(server.client, case.request)


def _time(case: Case, server: PeakServer) -> None:
    if case.machine.weights_gib:
        server.wait_for_disk()
    prompt = f"A harbour, take {len(case.samples)}, {case.request.shape}"
    case.samples.append(sampling.take_sample(server, replace(case.request, prompt=prompt)))
    case.peak_host_bytes = server.peak_host_bytes
    case.loading_host_bytes = server.loading_peak_bytes


def measure(group: Group, scratch: Path, args: argparse.Namespace) -> None:
    """Saves after every size, in place of the model's earlier results."""
    folder, cache = (args.models_folder or scratch) / group.model, scratch / "cache"
    if args.tiny:
        group = replace(group, steps=2, shapes=[Shape(96, 64, group.shapes[0].frames and 5)])
    write_model(tiny_model(group.model).name if args.tiny else group.model, folder)
    model = subject.at_path(str(folder))
    saved = Saved(store.FORMAT, store.VERSION, group.model, new_report(model, "measured").packages)
    sizes = {r: dict(_arm(group, r, m, cache) for m in group.machines) for r in group.requests}
    first = {spec: case for cases in reversed(sizes.values()) for spec, case in cases.items()}
    common = [*model.flags, "--attention-backend=torch_sdpa", "--sleep-on-idle", *args.server_flags]
    with Pool[PeakServer]() as pool:
        for spec, case in first.items():
            cap = {GPU_CAP: str(case.machine.gpu_gib)} if case.machine.way == "stock" else {}
            pool.launch(spec, Setup(common, overrides=cap, server=PeakServer).start)
        pool.wait_ready(lambda spec, server: compile_kernels(server, first[spec].request))
        for request, cases in sizes.items():
            for spec, case in cases.items():
                pool.attempt(spec, partial(_warm_up, case))
            for spec in turns(list(cases), args.rounds):
                pool.attempt(spec, partial(_time, cases[spec]))
            for spec in (spec for spec, case in cases.items() if case.machine.weights_gib):
                pool.attempt(spec, PeakServer.wait_for_disk)  # Its reads would slow the probe.
                saved.disk_bytes_per_s = disk_bytes_per_s(cache)
            saved.cases += [replace(c, failure=pool.failures.get(s)) for s, c in cases.items()]
            store.save(saved, args.out)
            print(f"Timed {group.model}, {request.shape}.", flush=True)
