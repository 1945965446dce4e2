"""What ChunkFlow cannot promise identical bits for, refused before anything is changed."""

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from sglang.multimodal_gen.runtime.entrypoints import control_requests
from sglang.multimodal_gen.runtime.entrypoints.post_training import io_struct
from sglang.multimodal_gen.runtime.pipelines_core.schedule_batch import OutputBatch
from sglang.multimodal_gen.runtime.platforms import current_platform

from sglang_chunkflow.engine.plugin import Original
from sglang_chunkflow.engine.rank import current_rank
from sglang_chunkflow.errors import ChunkFlowError
from sglang_chunkflow.settings import flag_of

_REQUESTS = {
    control_requests.SetLoraReq: "LoRA",
    control_requests.MergeLoraWeightsReq: "LoRA",
    control_requests.UnmergeLoraWeightsReq: "LoRA",
    io_struct.UpdateWeightFromTensorReqInput: "weight updates from tensors",
}
_ARGUMENTS = ("lora_path", "enable_torch_compile", "enable_breakable_cuda_graph")
_STOCK_TUNING = {
    "dit_offload_prefetch_size": 0,
    "dit_layerwise_resident_layers": 0,
    "dit_layerwise_residency_policy": "leading",
    "dit_layerwise_residency_lifetime": "forward",
}


def _message(feature: str) -> str:
    return f"ChunkFlow does not support {feature} yet. Use one or the other."


def refuse(feature: str) -> NoReturn:
    raise ChunkFlowError(_message(feature))


def check_arguments(arguments: Mapping[str, Any]) -> None:
    if not (current_platform.is_cuda() or current_platform.is_cpu()):
        refuse(f"{current_platform.device_name} devices")
    for key in _ARGUMENTS:
        if arguments.get(key):
            refuse(flag_of(key))
    for key, default in _STOCK_TUNING.items():
        if (arguments.get(key) or default) != default:
            raise ChunkFlowError(
                f"{flag_of(key)} tunes stock offload. Leave it out, and use --chunkflow-resident "
                "or --chunkflow-memory."
            )


def check_resolved(server_args: Any) -> None:
    """The same for what SGLang's defaults turned on."""
    if server_args.enable_torch_compile:
        raise ChunkFlowError(
            "--performance-mode speed turns on torch.compile for this model, which ChunkFlow "
            "does not support yet. Add --enable-torch-compile false."
        )
    if server_args.backend == "diffusers":
        refuse("--backend diffusers")
    if server_args.disagg_role != "monolithic":
        refuse("--disagg-role")


def guard_requests(handlers: dict[type, Callable[..., Any]]) -> None:
    def decline(requests: list[Any]) -> Any:
        # The LoRA routes read `error`, and the weight routes read `output`.
        message = _message(_REQUESTS[type(requests[0])])
        return OutputBatch(error=message, output={"success": False, "message": message})

    handlers.update(dict.fromkeys(_REQUESTS, decline))


def convert_to_lora(original: Original, *args: Any, **kwargs: Any) -> Any:
    """Some pipelines apply a LoRA of their own."""
    rank = current_rank()
    if rank is not None and rank.settings is not None:
        refuse("LoRA")
    return original(*args, **kwargs)
