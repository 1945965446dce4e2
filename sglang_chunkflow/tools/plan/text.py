"""The answer, for a terminal."""

from sglang_chunkflow.simulator.advice import FREE
from sglang_chunkflow.simulator.scenario import MAX_BATCH, MAX_FRAMES, Job
from sglang_chunkflow.tools.plan import service_text, verdict_text
from sglang_chunkflow.tools.plan.answer import Answer
from sglang_chunkflow.tools.plan.figures import counted, gib, ms
from sglang_chunkflow.tools.text import columns


def _peers(card: Answer) -> str:
    if card["gpus"] == 1:
        return ""
    peers = "NVLink" if card["nvlink_bytes_per_s"] else "PCIe"
    parts = [f"{peers} at {card['peer_bytes_per_s'] / 1e9:.4g} GB/s between GPUs"]
    if card["hosts"] > 1:
        network = f"{8 * card['network_bytes_per_s'] / 1e9:,.0f} Gb/s of network"
        parts.append(f"{card['hosts']} hosts with {network} each")
    return f"\n          {', '.join(parts[card['hosts'] == card['gpus'] :])}"


def _heading(answer: Answer) -> str:
    model, request, card = answer["model"], dict(answer["request"]), answer["hardware"]
    tokens, guidance = request.pop("tokens"), "with" if request["branches"] > 1 else "no"
    count = f"{card['gpus']} x " * (card["gpus"] > 1)
    each = " for each replica" * bool(answer["service"])
    name = model["name"] + " in FP8" * bool(model["quantization"])
    return (
        f"Model     {name}: {model['blocks']} blocks, {gib(model['weight_bytes'])} GiB, "
        f"and {gib(model['other_weight_bytes'])} GiB of encoders and VAE\n"
        f"Request   {Job(**request)}: {tokens:,} tokens, {request['steps']} steps, "
        f"{guidance} guidance\n"
        f"Hardware  {count}{card['name']}{each} ({card['source']})\n"
        f"          {gib(card['memory_bytes'])} GiB to use, "
        f"link {card['link_bytes_per_s'] / 1e9:.3g} GB/s, "
        f"GEMM {card['gemm_flops_per_s'] / 1e12:.0f} and attention "
        f"{card['attention_flops_per_s'] / 1e12:.0f} TFLOP/s{_peers(card)}"
    )


def _splits(answer: Answer) -> str:
    rows = [["Split", "No offload ms", "ChunkFlow ms", "Weights GiB", ""]]
    for split in answer["splits"]:
        chosen = split["chosen"]
        uses = [name for name in ("lockstep", "sharded") if chosen[name]] + chosen["exchange"]
        notes = ["SGLang's default"] * split["is_sglang_default"]
        notes += ["chosen"] * (split["name"] == answer["split"])
        figures = ms(split["no_offload_ms"]), ms(chosen["step_ms"]), gib(chosen["weight_bytes"])
        rows.append([", ".join([split["name"], *uses]), *figures, ", ".join(notes)])
    return f"Ways to use the GPUs (simulated)\n{columns(rows)}"


def _variants(answer: Answer) -> str:
    rows = [["Exchange", "Shard", "Step ms", "Collectives ms", "From host GB", "Weights GiB", ""]]
    for point in answer["variants"]:
        exchange, shard = ",".join(point["exchange"]) or "flat", "on" if point["sharded"] else "off"
        times = ms(point["step_ms"]), ms(point["collective_ms"])
        note = "chosen" if point == answer["chosen"] else "only if asked" * point["sharded"]
        copied = f"{point['wire_bytes'] / 1e9:.1f}"
        rows.append([exchange, shard, *times, copied, gib(point["weight_bytes"]), note])
    return f"Sharding and exchanges, with {answer['split']} (simulated)\n{columns(rows)}"


def _curve(answer: Answer) -> str:
    def row(name: str, memory: str, step: Answer) -> list[str]:
        over = step["step_ms"] / answer["no_offload"]["step_ms"] - 1
        is_chosen = step == answer["chosen"] and answer["verdict"]["ways"][-1]["runs"]
        note = "chosen" if is_chosen else "does not fit" * (not step.get("fits", 1))
        return [name, memory, ms(step["step_ms"]), f"{over:+.1%}", step["limit"], note]

    rows = [["Resident", "Weights GiB", "Step ms", "Over no offload", "Limit", ""]]
    for point in answer["curve"]:
        share = point["resident_share"]
        name = "<1%" if 0 < share < 0.005 else f"{share:.0%}"
        name += ", packed" * point["packed_residents"]
        rows.append(row(name, gib(point["weight_bytes"]), point))
    exchange = "".join(f", {name}" for name in answer["chosen"]["exchange"])
    whole = gib(answer["model"]["weight_bytes"] + answer["exchange_cache_bytes"])
    rows.append(row(f"No offload{exchange}", whole, answer["no_offload"]))
    rows.append(row("Stock, none resident", "-", answer["stock"]))
    each = f" on each GPU, with {answer['split']}{exchange}" * (answer["hardware"]["gpus"] > 1)
    raw = ", packing off" * (not answer["chosen"]["packed"])
    return f"Step time against memory{each}{raw} (simulated)\n{columns(rows)}"


def _threshold(answer: Answer) -> str:
    free = answer["free_from"]
    is_clip = free["unit"] == "frames"

    def amount(count: float) -> str:
        return counted(count, "frame") if is_clip else f"batch {count}"

    if free["simulated"] is None:
        most = MAX_FRAMES if is_clip else MAX_BATCH
        verdict = f"is never free at this size, up to {amount(most)}"
    elif free["simulated"] == 1:
        verdict = "is always free at this size"
    else:
        verdict = f"is free from {amount(free['simulated'])} at this size"
    slices = "The steps above also pay for slices.\n" * answer["verdict"]["ways"][-1]["sliced"]
    return (
        f"Offload {verdict} (nothing resident, within {FREE - 1:.0%} of no offload).\n{slices}"
        f"For raw weights, the paper's closed form gives {amount(free['closed_form'])}."
    )


def _needs(answer: Answer) -> str:
    card, copies = answer["hardware"], answer["host_copies"]
    size, memory = gib(answer["host_bytes"]), "each host's" if card["hosts"] > 1 else "host"
    pins = f"The DiT pins {size} GiB of {memory} memory"
    if answer["verdict"]["ways"][-1]["cache_bytes"]:
        pins = f"The DiT takes {size} GiB, in {memory} memory as far as it fits"
    if card["gpus"] * card["replicas"] > card["hosts"]:
        pins += f", a copy on each of {copies} NUMA nodes" if copies > 1 else ", shared by the GPUs"
    return (
        f"Activations take up to {gib(answer['activation_bytes'])} GiB of each GPU.\n"
        f"{pins}. Stock offload takes up to {gib(answer['stock_host_bytes'])} GiB."
    )


def _serving(answer: Answer, way: Answer, servers: int) -> str:
    if (hosts := answer["hardware"]["hosts"]) == 1:
        how = "Serve it with" if servers == 1 else "Run this on each host, behind a load balancer"
        return f"{how}:\n  {way['command']}"
    groups = f"Make {servers} servers of {hosts} hosts, behind a load balancer.\n" * (servers > 1)
    return (
        f"{groups}Run this on each host, with RANK from 0 to {hosts - 1}, and a free port of "
        f"host 0 as HOST:PORT:\n  {way['command']}"
    )


def render(answer: Answer) -> str:
    layout = service_text.chosen_layout(answer)
    way = verdict_text.chosen_way(layout or answer["verdict"])
    if layout and way:
        start = [service_text.summary(answer, layout, way), service_text.layouts(answer)]
    else:
        start = [verdict_text.summary(answer)]
    parts = [
        *start,
        _heading(answer),
        verdict_text.ways(answer),
        *([_splits(answer)] if answer["hardware"]["gpus"] > 1 else []),
        *([_variants(answer)] if answer["variants"] else []),
        _curve(answer),
        f"{_threshold(answer)}\n{_needs(answer)}",
        *(f"Warning: {warning}" for warning in answer["warnings"]),
        *([_serving(answer, way, layout["servers"] if layout else 1)] if way else []),
    ]
    # A folder's name must not steer the terminal.
    return "".join(c if c.isprintable() or c == "\n" else "?" for c in "\n\n".join(parts))
