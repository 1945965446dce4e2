"""How fast weights reach each GPU, and what else crosses those links."""

from collections.abc import Iterable, Iterator

from sglang_chunkflow.tools.doctor.facts import Facts, Finding, Gpu, Pair

# One way, after line coding, by PCIe generation.
_LANE_BYTES_PER_S = {1: 0.25e9, 2: 0.5e9, 3: 0.985e9, 4: 1.969e9, 5: 3.938e9, 6: 7.563e9}
_FULL_WIDTH = 16
# Packet headers leave a healthy link at 80-90% of its rate.
_HEALTHY_SHARE = 0.6
_SHARED_BELOW = 0.8
# A healthy PCIe 4.0 x16 link is above this, and no PCIe 3.0 link is.
_SLOW_BYTES_PER_S = 16e9
_SEND_LESS = "Keep --chunkflow-pack on, and leave the GPU free memory for resident weights."


def _send_less(facts: Facts) -> str:
    if facts.hardware and any(map(_is_linked, facts.hardware.pairs)):
        return f"Use --ulysses-degree, so that ranks split each fetch over NVLink. {_SEND_LESS}"
    return _SEND_LESS


def _is_linked(pair: Pair) -> bool:
    """NCCL cannot use a bridge where the driver denies peer access."""
    return bool(pair.nvlink) and pair.peer_access


def _speed(bytes_per_s: float) -> str:
    return f"{bytes_per_s / 1e9:.1f} GB/s"


def _pcie(gpu: Gpu) -> Iterator[Finding]:
    if (link := gpu.pcie) is None:
        message = f"Neither NVML nor /sys gives GPU {gpu.index}'s PCIe generation and width."
        yield Finding("pcie", "unchecked", message)
        return
    runs = f"GPU {gpu.index} runs at PCIe {link.generation}.0 x{link.width}"
    rate = _LANE_BYTES_PER_S.get(link.generation, 0) * link.width
    speed = gpu.pinned_bytes_per_s or 0
    if speed > rate:  # A virtual machine's made-up link, or NVLink to the CPU.
        message = f"{runs}, it says, but copies faster than that allows. Trust the measurement."
        yield Finding("pcie", "unchecked", message)
        return
    limits = []
    if link.card_generation and link.generation < link.card_generation:
        message = f"{runs}, though the card can do {link.card_generation}.0."
        advice = "Each generation doubles the speed. Check the slot, riser and BIOS setting."
        limits.append((message, advice))
    if link.width < _FULL_WIDTH:
        message = f"{runs}, with {link.width / _FULL_WIDTH:.0%} of a full slot's lanes."
        limits.append((message, "If the card has 16 lanes, move it to a slot that wires them all."))
    if 0 < speed < _HEALTHY_SHARE * rate:
        message = f"{runs}, but copies reach only {speed / rate:.0%} of its {_speed(rate)}."
        advice = "Look for other traffic on the link, a slower switch above it, or an IOMMU."
        limits.append((message, advice))
    yield from (Finding("pcie", "limit", *limit) for limit in limits)
    if not limits:
        yield Finding("pcie", "ok", f"{runs}.")


def links(facts: Facts) -> Iterator[Finding]:
    working = [gpu for gpu in facts.gpus if not gpu.error]
    if not working:
        yield Finding("link", "unchecked", "Bandwidth, PCIe and topology need a working GPU.")
    for gpu in working:
        if (speed := gpu.pinned_bytes_per_s) is None:
            message = f"GPU {gpu.index} got no pinned memory, so only pageable copies were timed."
            yield Finding("link", "unchecked", message)
        else:
            message = (
                f"GPU {gpu.index} receives {_speed(speed)}. A step that streams 10 GB takes at "
                f"least {10e9 / speed * 1e3:.0f} ms, and waits for the link if it computes faster."
            )
            slow = speed < _SLOW_BYTES_PER_S
            advice = _send_less(facts) if slow else None
            yield Finding("link", "limit" if slow else "ok", message, advice)
        yield from _pcie(gpu)


def uplinks(facts: Facts) -> Iterator[Finding]:
    if facts.hardware is None or len(facts.gpus) < 2:
        return
    shares, total = {}, 0.0
    for gpu in facts.gpus:
        if gpu.together_bytes_per_s and gpu.pinned_bytes_per_s:
            shares[gpu.index] = gpu.together_bytes_per_s / gpu.pinned_bytes_per_s
            total += gpu.together_bytes_per_s
    slowed = [f"GPU {at} to {share:.0%}" for at, share in shares.items() if share < _SHARED_BELOW]
    message = f"Copying at once, {len(shares)} GPUs receive {_speed(total)} in all"
    if not shares:
        cause = facts.hardware.together_error or "fewer than two could copy from pinned memory"
        yield Finding("uplink", "unchecked", f"The GPUs were not timed together: {cause}.")
    elif slowed:
        message += f", and slow down: {', '.join(slowed)}. They share an uplink or the host's RAM."
        advice = "Prefer GPUs under different switches (`nvidia-smi topo -m`), and send less. "
        yield Finding("uplink", "limit", message, advice + _send_less(facts))
    else:
        yield Finding("uplink", "ok", f"{message}, each about as fast as alone.")


def _named(pairs: Iterable[Pair], among: int) -> str:
    names = [f"{pair.first}-{pair.second}" for pair in pairs]
    return "the GPUs" if len(names) == among else f"GPUs {', '.join(names)}"


def topology(facts: Facts) -> Iterator[Finding]:
    if facts.hardware is None or not (pairs := facts.hardware.pairs):
        return
    if unknown := [pair for pair in pairs if pair.nvlink is None]:
        cause = facts.hardware.nvml_error or "the driver does not say"
        message = f"NVLink between {_named(unknown, len(pairs))} is unknown: {cause}."
        yield Finding("topology", "unchecked", message)
    if linked := list(filter(_is_linked, pairs)):
        message = (
            f"NVLink joins {_named(linked, len(pairs))}, so their collectives avoid PCIe. With "
            "--chunkflow-shard on, each of N sequence-parallel ranks can copy 1/N of the weights."
        )
        yield Finding("topology", "ok", message)
    advice = "Leave --chunkflow-yield on auto. It pauses copies for collectives where that pays."
    if linked:
        advice = f"Put a server's ranks on GPUs that NVLink joins. Otherwise: {advice}"
    if len(linked) > 1:
        advice += " Across such groups, also time --chunkflow-exchange topology."
    if pcie := [pair for pair in pairs if pair.nvlink is False and pair.peer_access]:
        message = (
            f"Collectives between {_named(pcie, len(pairs))} share PCIe with the weights. Sharded "
            "fetches gain only if those links are faster than the host's."
        )
        yield Finding("topology", "limit", message, advice)
    if staged := [pair for pair in pairs if not pair.peer_access]:
        message = (
            f"There is no peer access between {_named(staged, len(pairs))}, so their collectives "
            "pass through host memory, on the links that carry the weights. Sharding gains nothing."
        )
        yield Finding("topology", "limit", message, advice)
