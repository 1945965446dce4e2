"""`chunkflow plan`: whether a request runs, how fast and with which flags, without running it."""

import argparse
import json
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from sglang_chunkflow import settings, units
from sglang_chunkflow.cli.values import file_path, parsed_by, whole_number
from sglang_chunkflow.errors import ChunkFlowError, parse_as
from sglang_chunkflow.simulator.advice import Advice, Question, advise
from sglang_chunkflow.simulator.hardware import (
    CARDS,
    OWN_CARD,
    Hardware,
    find_card,
    in_usual_hosts,
    own_card,
    with_memory,
)
from sglang_chunkflow.simulator.scenario import (
    MAX_BATCH,
    MAX_FRAMES,
    MAX_GPUS,
    MAX_STEPS,
    Exchange,
    Job,
)
from sglang_chunkflow.simulator.service import MAX_CLIENTS, plan_service
from sglang_chunkflow.tools.plan import text
from sglang_chunkflow.tools.plan.answer import answer
from sglang_chunkflow.tools.plan.model import Model
from sglang_chunkflow.tools.plan.models import PRESETS, load_model, quantised
from sglang_chunkflow.tools.plan.service_answer import service_answer
from sglang_chunkflow.tools.plan.speeds import parse_speed
from sglang_chunkflow.tools.text import parse_size

MEASURED = "measure"
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def _word(value: str) -> str:
    return value.strip().lower()


def _parse_memory(text: str) -> int:
    if (nbytes := units.parse_size(text)) < units.GIB:
        raise ChunkFlowError("expected 1GiB or more, with its unit, as in 16GiB")
    return nbytes


def _parse_tflops(text: str) -> float:
    expected = "TFLOP/s from 1 to 100000, such as 82.6"
    if not 1 <= (number := units.parse_number(text, expected)) <= 100_000:
        raise ChunkFlowError(f"expected {expected}")
    return float(number)


def _is_fp8(text: str) -> bool:
    if _word(text) not in ("fp8", "none", "off", "bf16"):
        raise ChunkFlowError("only fp8 has a cost model; time other formats with `chunkflow ab`")
    return _word(text) == "fp8"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=f"{', '.join(PRESETS)}, or a folder with the model's config")
    cards = f"{', '.join(CARDS)}; or {MEASURED}, to time this machine (the default)"
    add("--hardware", "--gpu", metavar="CARD", help=cards)
    tflops = "for a card of your own: its dense BF16 peak. Add --gpu-memory and --memory-bandwidth"
    add("--tflops", metavar="N", type=parsed_by(_parse_tflops), help=tflops)
    add("--memory-bandwidth", metavar="SPEED", help="that card's own memory's: 500GB/s")
    formats = "fp8, as for SGLang, or none"
    add("--quantization", "--quantisation", type=parsed_by(_is_fp8), metavar="FORMAT", help=formats)
    count = whole_number(1, MAX_GPUS)
    add("--num-gpus", "--gpus", metavar="N", type=count, default=1, help="of all hosts together")
    add("--nnodes", "--hosts", metavar="N", type=count, help="default: up to 8 GPUs a host")
    add("--numa-nodes", metavar="N", type=count, help="with GPUs, a host (default: 2 above 4 GPUs)")
    add("--size", "--request", metavar="WxH[xFRAMES]", help="default: the model's own")
    add("--frames", metavar="N", type=whole_number(1, MAX_FRAMES), help="default: the model's own")
    add("--batch", metavar="N", type=whole_number(1, MAX_BATCH), default=1, help="outputs at once")
    add(
        "--guidance",
        type=_word,
        choices=("on", "off"),
        help="two passes a step (default: the model's)",
    )
    add("--steps", metavar="N", type=whole_number(1, MAX_STEPS), help="default: the model's own")
    clients = "clients that each keep a request waiting: gives throughput, and compares replicas"
    add("--concurrency", metavar="N", type=whole_number(1, MAX_CLIENTS), help=clients)
    memory = parsed_by(_parse_memory)
    add("--gpu-memory", "--vram", metavar="SIZE", type=memory, help="if not the card's: 12GiB")
    add("--host-memory", "--ram", metavar="SIZE", type=memory, help="each host's RAM: 32GiB")
    add("--disk", metavar="SPEED", help="for weights that RAM has no room for (default: 2.5GB/s)")
    add("--link", metavar="SPEED", help="host to each GPU, if not the card's best: 12GB/s")
    add("--peers", type=_word, choices=("pcie", "nvlink"), help="default: as the card is sold")
    add("--peer-link", metavar="SPEED", help="what a GPU receives in a collective: 40GB/s")
    add("--network", metavar="SPEED", help="all of a host's adapters: 8x400Gb/s or 100GbE")
    add("--plot", type=file_path, metavar="FILE", help="the curve and roofline: .png, .svg or .pdf")
    add("--json", action="store_true", help="print JSON in place of text")
    settings.add_flags(parser)


def run(args: argparse.Namespace) -> int:
    given = {key: value for key, value in vars(args).items() if settings.is_our_key(key)}
    wanted = settings.read_settings({settings.SWITCH: True, **given})
    if wanted is None:
        raise ChunkFlowError("A plan always shows ChunkFlow and no offload. Leave out --chunkflow.")
    asked = settings.read_exchange(given)
    given.pop(settings.SWITCH, None)
    given = {key: value for key, value in given.items() if _word(value) != "auto"}
    flags = [
        part for key, value in given.items() for part in (settings.flag_of(key), value.strip())
    ]
    model = load_model(args.model)
    model = quantised(model) if args.quantization else model
    job, plot = _job(args, model), args.plot and _plot_path(args.plot)
    exchange = Exchange.of(asked, job.steps) if "chunkflow_exchange" in given else None
    hardware, service = _hardware(args), None
    question = Question(model.dit, model.parts, job, hardware, args.num_gpus, wanted, exchange)
    if args.concurrency:
        planned = plan_service(question, args.concurrency)
        question, service = planned.best.question, service_answer(model, planned, flags)
    advice = advise(question)
    if plot:
        _draw(model, advice, plot)
    found = answer(model, advice, flags, service)
    print(json.dumps(found, indent=1) if args.json else text.render(found))
    return 0


def _job(args: argparse.Namespace, model: Model) -> Job:
    job, frames = model.default_job, args.frames
    if args.size is not None:
        parse = partial(parse_size, min_side=model.dit.side)
        width, height, in_size = parse_as("--size", args.size, parse)
        if in_size and frames not in (None, in_size):
            raise ChunkFlowError(f"--size has {in_size} frames and --frames {frames}. Give one.")
        job, frames = replace(job, width=width, height=height), in_size or frames
    if (frames or 1) > 1 and not model.dit.is_video:
        raise ChunkFlowError("This model makes images. Leave out the frames, or use --batch.")
    branches = {None: job.branches, "on": 2, "off": 1}[args.guidance]
    job = replace(job, frames=frames or job.frames, steps=args.steps or job.steps)
    return replace(job, batch=args.batch, branches=branches)


def _card(args: argparse.Namespace) -> Hardware:
    bandwidth = _speed("--memory-bandwidth", args.memory_bandwidth)
    is_own = bool(args.tflops or bandwidth)
    name = args.hardware if args.hardware is not None else OWN_CARD if is_own else MEASURED
    if _word(name) == OWN_CARD:
        if not (args.gpu_memory and args.tflops and bandwidth):
            raise ChunkFlowError(
                "A card of your own needs all of --gpu-memory, --tflops and --memory-bandwidth."
            )
        return own_card(args.gpu_memory, args.tflops, bandwidth)
    if is_own:
        raise ChunkFlowError(
            "--tflops and --memory-bandwidth describe a card of your own. Leave out --hardware."
        )
    if _word(name) not in (MEASURED, "measured"):
        return find_card(name)
    if find_spec("torch") is None:
        raise ChunkFlowError("Measuring this machine needs torch. Name a preset with --hardware.")
    from sglang_chunkflow.tools.plan.machine import this_machine

    return this_machine()


def _speed(flag: str, given: str | None, *, is_network: bool = False) -> float | None:
    parse = partial(parse_speed, is_network=is_network)
    return None if given is None else parse_as(flag, given, parse)


def _hardware(args: argparse.Namespace) -> Hardware:
    link, peer = _speed("--link", args.link), _speed("--peer-link", args.peer_link)
    network = _speed("--network", args.network, is_network=True)
    card = in_usual_hosts(_card(args), args.num_gpus, args.nnodes)
    if network and card.hosts == 1:
        raise ChunkFlowError("--network has no effect on one host. Add --nnodes, or leave it out.")
    card = replace(
        card,
        link_bytes_per_s=link or card.link_bytes_per_s,
        network_bytes_per_s=network or card.network_bytes_per_s,
        numa_nodes=args.numa_nodes or card.numa_nodes,
        host_memory_bytes=args.host_memory or card.host_memory_bytes,
        disk_bytes_per_s=_speed("--disk", args.disk) or card.disk_bytes_per_s,
    )
    card = with_memory(card, args.gpu_memory) if args.gpu_memory else card
    if args.peers == "nvlink" or (args.peers is None and card.nvlink_bytes_per_s):
        if not (nvlink := peer or card.nvlink_bytes_per_s):
            raise ChunkFlowError(f"No NVLink speed is known for {card.name}. Add --peer-link.")
        return replace(card, nvlink_bytes_per_s=nvlink)
    share = peer / card.link_bytes_per_s if peer else card.exchange_share
    return replace(card, nvlink_bytes_per_s=None, exchange_share=share)


def _plot_path(path: Path) -> Path:
    if path.suffix.lower() not in _PLOT_SUFFIXES:
        raise ChunkFlowError(f"--plot {path}: the name must end in {', '.join(_PLOT_SUFFIXES)}.")
    if find_spec("matplotlib") is None:
        raise ChunkFlowError("--plot needs matplotlib. Run: pip install matplotlib")
    return path


def _draw(model: Model, advice: Advice, path: Path) -> None:
    from sglang_chunkflow.tools.plan.plot import draw

    try:
        draw(Path(model.name).name, advice, path)
    except OSError as error:
        raise ChunkFlowError(
            f"Cannot write {path}: {error.strerror}. Name another place."
        ) from None
