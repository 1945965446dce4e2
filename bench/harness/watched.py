"""A server whose loading and whose reads from disk are measured."""

import time
from contextlib import suppress

import psutil

from sglang_chunkflow.tools.server import Server


class WatchedServer(Server):
    """Notes how long its weights take to load, and its most host memory meanwhile."""

    loading_s = 0.0
    loading_peak_bytes = 0

    def wait_ready(self) -> None:
        began: list[float] = []

        def watch() -> None:
            self.loading_peak_bytes = max(self.loading_peak_bytes, self.host_bytes(quick=True))
            if not began and "Loading required components" in self.log.read_text(errors="replace"):
                began.append(time.perf_counter())

        super().wait_ready(watch)
        self.loading_s = time.perf_counter() - min(began, default=time.perf_counter())

    def read_bytes(self) -> int:
        """From the disk so far, by the kernel's count."""
        nbytes = 0
        for process in self.processes():
            with suppress(psutil.Error):
                nbytes += process.io_counters().read_bytes
        return nbytes
