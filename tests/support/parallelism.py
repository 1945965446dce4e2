"""The flags of each kind of parallelism, and a wait for ranks to end."""

import time
from contextlib import suppress

import psutil
import pytest
from support.releases import RELEASE
from support.servers import (
    ON_GPU,
)

TENSOR = ["--num-gpus=2", "--tp-size=2"]
CFG = ["--num-gpus=2", "--enable-cfg-parallel"]
RING = ["--num-gpus=2", "--sp-degree=2", "--ring-degree=2", "--ulysses-degree=1"]
needs_ring = pytest.mark.skipif(RELEASE == "1.0.1" and not ON_GPU, reason="it has no ring on a CPU")


def still_running_after(seconds, processes):
    def is_running(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1

    deadline = time.monotonic() + seconds
    while any(map(is_running, processes)) and time.monotonic() < deadline:
        time.sleep(0.1)
    return list(filter(is_running, processes))
