"""Whether the host can hold and pin the weights, and hold them near the GPUs."""

from collections.abc import Iterator

from sglang_chunkflow.tools.doctor.facts import Facts, Finding
from sglang_chunkflow.units import GIB, format_size

# Ample for NCCL's buffers, which a container's default of 64 MiB may not hold.
_SHM_BYTES = GIB
_FAR_SHARE = 0.9


def _gib(nbytes: float) -> str:
    return f"{nbytes / GIB:.1f} GiB"


def _host_copies(facts: Facts) -> int:
    """Ranks share one copy of the DiT on each NUMA node that they are bound to."""
    known = {node.node for node in facts.numa_nodes or () if node.cpus}
    bound = set() if _why_unbound(facts) else {gpu.numa_node for gpu in facts.gpus} & known
    return max(len(bound), 1)


def host_memory(facts: Facts) -> Iterator[Finding]:
    if unified := next((gpu for gpu in facts.gpus if gpu.unified_memory), None):
        message = (
            f"GPU {unified.index} ({unified.name}) has unified memory, so a host copy would hold "
            "the weights twice."
        )
        yield Finding("memory", "problem", message, "Serve without --chunkflow.")
        return
    memory, copies = facts.memory, _host_copies(facts)
    if memory.cgroup_version is None:
        message = "The cgroup cannot be read, so a container's memory limit would go unseen."
        yield Finding("memory", "unchecked", message)
    if memory.available_bytes is None:
        yield Finding("memory", "unchecked", "/proc/meminfo does not say how much memory is free.")
        return
    limit, room = memory.cgroup_limit_bytes, memory.available_bytes / copies
    capped = limit is not None and limit < (memory.total_bytes or limit + 1)
    message = f"{_gib(memory.available_bytes)} of host memory is free"
    if limit is not None and capped:
        message += f", under a cgroup v{memory.cgroup_version} limit of {_gib(limit)}"
    if len(facts.gpus) < 2:
        message += ". The DiT, as packed, and any offloaded encoders must fit in that."
    else:
        where = f" on each of {copies} NUMA nodes" if copies > 1 else ""
        message += (
            f". Ranks share one copy of the DiT{where}. As packed, it must fit in {_gib(room)}, "
            "less any encoders that each rank offloads."
        )
    if room < max((gpu.memory_bytes for gpu in facts.gpus), default=0):
        more = "Raise the limit (docker run --memory)" if capped else "Free or add host memory"
        advice = f"{more}. For a larger DiT, stock offload can stream from the checkpoint files."
        yield Finding("memory", "limit", f"{message} That is less than a GPU holds.", advice)
    else:
        yield Finding("memory", "ok", message)


def pinning(facts: Facts) -> Iterator[Finding]:
    lock = facts.memory.lock_limit_bytes
    ulimit = f"`ulimit -l` is {'unlimited' if lock is None else format_size(lock)}"
    trial = facts.hardware.pin_trial if facts.hardware else None
    if trial is None:
        yield Finding("pinning", "unchecked", f"The trial needs a working GPU. {ulimit}.")
    elif trial.pinned_bytes < trial.asked_bytes:
        message = (
            f"The host pinned only {format_size(trial.pinned_bytes)} of "
            f"{format_size(trial.asked_bytes)}, and {ulimit}. Weights past that copy slowly, "
            "and not beside compute."
        )
        advice = "Run `ulimit -l unlimited`, or docker run --ulimit memlock=-1."
        if lock is None or lock > trial.asked_bytes:
            advice = "The driver or a sandbox sets this cap. Ask the host's administrator."
        yield Finding("pinning", "limit", message, advice)
    else:
        # NVIDIA's driver often pins past the limit, so only the trial can tell.
        passed = lock is not None and lock < trial.pinned_bytes
        message = (
            f"Pinned all {format_size(trial.pinned_bytes)} of the trial in {trial.seconds:.1f} s. "
            f"{ulimit}{', which does not bind CUDA here' if passed else ''}."
        )
        yield Finding("pinning", "ok", message)


def shared_memory(facts: Facts) -> Iterator[Finding]:
    free = facts.memory.shm_free_bytes
    if free is None:
        yield Finding("shm", "unchecked", "/dev/shm cannot be read.")
    elif free < _SHM_BYTES and len(facts.gpus) > 1:
        message = f"/dev/shm has {format_size(free)} free. NCCL may fail to join the ranks."
        yield Finding("shm", "limit", message, "Use docker run --shm-size 16g, or --ipc host.")
    else:
        message = f"/dev/shm has {format_size(free)} free. The host copy takes none of it."
        yield Finding("shm", "ok", message)


def _why_unbound(facts: Facts) -> tuple[str, str] | None:
    if facts.hooks and not facts.hooks.auto_numa_bind:
        return "SGLANG_AUTO_NUMA_BIND is off", "Unset it"
    if not facts.software.numactl and (not facts.hooks or facts.hooks.numa_bind_needs_numactl):
        return "numactl is not installed", "Install it"
    return None


def numa(facts: Facts) -> Iterator[Finding]:
    nodes = facts.numa_nodes
    if nodes is None:
        yield Finding("numa", "unchecked", "/sys does not list the NUMA nodes.")
        return
    if len(nodes) == 1:
        yield Finding("numa", "ok", "There is one NUMA node, so placement does not matter.")
        return
    cpus = {node.node: node.cpus for node in nodes}
    if not facts.gpus:
        yield Finding("numa", "unchecked", f"There are {len(nodes)} nodes, and no GPU to place.")
    for gpu in facts.gpus:
        if gpu.numa_node not in cpus:
            message = f"/sys does not say which of {len(nodes)} nodes GPU {gpu.index} is on."
            yield Finding("numa", "unchecked", message)
            continue
        place = f"GPU {gpu.index} is on node {gpu.numa_node}"
        near, far = gpu.pinned_bytes_per_s, gpu.far_bytes_per_s
        cost = f" From another node, copies run at {far / near:.0%}." if near and far else ""
        harmless = near and far and far >= _FAR_SHARE * near
        if not cpus[gpu.numa_node]:
            message = f"{place}, whose CPUs this process may not use. Weights may lie far from it."
            advice = f"Allow CPUs of node {gpu.numa_node} (docker run --cpuset-cpus, or taskset)."
            yield Finding("numa", "limit", message, advice)
        elif (unbound := _why_unbound(facts)) and not harmless:
            message = f"{place}, but SGLang will not bind its worker there: {unbound[0]}.{cost}"
            order = " ".join(str(other.numa_node or 0) for other in facts.gpus)
            yield Finding("numa", "limit", message, f"{unbound[1]}, or pass --numa-node {order}")
        else:
            yield Finding("numa", "ok", f"{place}.{cost}")
