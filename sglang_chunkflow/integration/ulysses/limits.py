"""Server arguments that `--chunkflow-exchange` cannot serve, refused before anything loads."""

from typing import Any, NoReturn

from sglang.multimodal_gen.runtime.platforms import current_platform

from sglang_chunkflow.errors import ChunkFlowError
from sglang_chunkflow.exchange_settings import V_FIRST, ExchangeSettings


def refuse(feature: str, fix: str = "Use one or the other.") -> NoReturn:
    raise ChunkFlowError(f"--chunkflow-exchange does not support {feature}. {fix}")


def check_arguments(args: Any, exchange: ExchangeSettings) -> None:
    """`args` are resolved, so they include what SGLang's defaults turned on."""
    if not (current_platform.is_cuda() or current_platform.is_cpu()):
        refuse(f"{current_platform.device_name} devices", "Leave it out.")
    if args.backend == "diffusers":
        refuse("--backend diffusers")
    if args.disagg_role != "monolithic":
        refuse("--disagg-role")
    if args.enable_torch_compile:
        refuse("torch.compile", "Add --enable-torch-compile false.")
    if args.enable_breakable_cuda_graph:
        refuse("--enable-breakable-cuda-graph")
    if args.ring_degree > 1:
        refuse("--ring-degree")
    if args.kv_gather_degree > 1 or args.ulysses_degree < 2:
        raise ChunkFlowError(
            "--chunkflow-exchange changes Ulysses' all-to-alls, and this server would run none. "
            "Pass --num-gpus N --ulysses-degree N, with N from 2 up, and no --kv-gather-degree."
        )
    if V_FIRST in exchange.strategies and args.tp_size > 1:
        # Its collectives would run beside V's, on another communicator.
        refuse("v-first with --tp-size")
    exchange.groups_for(args.ulysses_degree)
