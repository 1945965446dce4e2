"""Warming a server up, and timing one request on it."""

import hashlib
import time
from collections.abc import Callable
from dataclasses import replace

from sglang_chunkflow.planning.trials import MAX_RUNS
from sglang_chunkflow.tools.ab.report import Sample
from sglang_chunkflow.tools.client import Client, Request
from sglang_chunkflow.tools.server import Server

WARM_UP_STEPS = 2
# `auto` times every step but a request's first. It gives up its trials after `MAX_RUNS` requests.
TUNING_STEPS, MAX_TUNING_REQUESTS = 5, MAX_RUNS


def warm_up(client: Client, request: Request, tick: Callable[[], object] = lambda: None) -> bool:
    """Sends one short request, then more while any rank is tuning. False if one still is."""

    def settled_after(steps: int) -> bool:
        client.generate(replace(request, steps=steps))
        return not any(rank.tuning for rank in client.stats())

    if settled_after(WARM_UP_STEPS):
        return True
    for _ in range(MAX_TUNING_REQUESTS):
        tick()
        if settled_after(TUNING_STEPS):
            return True
    return False


def take_sample(server: Server, request: Request) -> Sample:
    started = time.perf_counter()
    output = server.client.generate(request)
    seconds = time.perf_counter() - started
    digest = hashlib.sha256(output).hexdigest()
    return Sample(seconds, digest, server.host_bytes(), server.client.stats())
