"""What a request's fields say before it runs: its size, and which others it can run with."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any

from sglang.multimodal_gen.runtime.disaggregation.roles import RoleType
from sglang.multimodal_gen.runtime.pipelines_core.schedule_batch import Req

from sglang_chunkflow.integration import compiling
from sglang_chunkflow.planning.admission import Waiting
from sglang_chunkflow.runtime.request import RequestSize

if TYPE_CHECKING:
    from sglang_chunkflow.integration.worker import Worker

# Their stages keep nothing of a request but what `Dispatcher` swaps. A subclass is another one.
_CHECKED_PIPELINES = (
    "WanPipeline",
    "WanImageToVideoPipeline",
    "FluxPipeline",
    "QwenImagePipeline",
    "QwenImageEditPipeline",
    "HunyuanVideoPipeline",
)
# Any other field may alter the model, so it must be equal.
_MAY_DIFFER = frozenset(
    (
        *("request_id", "prompt", "prompt_path", "negative_prompt", "image_path", "seed"),
        *("width", "height", "num_frames", "fps", "num_outputs_per_prompt", "num_inference_steps"),
        *("guidance_scale", "guidance_scale_2", "true_cfg_scale", "guidance_rescale"),
        *("output_path", "output_file_name", "output_quality", "output_compression"),
        *("task_type", "perf_dump_path", "return_image_bytes", "return_file_paths_only"),
    )
)
# These keep a request's state on the model or the process, or change the model from step to step.
_RUN_ALONE = (
    *("enable_cache_dit", "enable_teacache", "enable_spectrum", "skip_softmax_params"),
    *("step_precision", "lora", "profile", "rollout"),
)
# For one that an input image or the model decides later. It is typical, yet no real size's.
_UNKNOWN_SIDE = 1000


def obstacle(worker: "Worker", pipeline: Any) -> str | None:
    """Why this server cannot."""
    args, name = worker.server_args, type(pipeline).__name__
    if name not in _CHECKED_PIPELINES:
        return f"{name} has not been checked for running them together"
    uses = {
        "--chunkflow-exchange": worker.activation.exchange,
        "--enable-torch-compile": compiling.is_on(args),
        "--request-time-limit": getattr(args, "request_time_limit", None),
        "--chunkflow-slice on": worker.settings and worker.settings.slicing,
        "disaggregated roles": args.disagg_role != RoleType.MONOLITHIC,
    }
    return next((f"it cannot yet run them together with {use}" for use in uses if uses[use]), None)


def settings_of(request: object) -> object:
    """What must be equal. `None` for what runs alone, such as a control call."""
    if not isinstance(request, Req) or request.is_warmup or request.session is not None:
        return None
    params = request.sampling_params
    fields = {field.name: getattr(params, field.name) for field in dataclasses.fields(params)}
    if any(map(fields.get, _RUN_ALONE)) or fields["progressive_mode"] != "fullres":
        return None
    return {name: value for name, value in fields.items() if name not in _MAY_DIFFER}


def head_of(queued: Sequence[Any], batch_size: int) -> Waiting:
    """The first, with those of its size that SGLang may merge it with."""
    first, size = queued[0], size_of(queued[:1])
    alike = (other for other in queued if isinstance(other, Req) and size_of([other]) == size)
    count = len(list(islice(alike, max(1, batch_size))))
    pixels = count * size.pixels * (2 if first.do_classifier_free_guidance else 1)
    return Waiting(pixels, first.num_inference_steps or 0, is_last=count == len(queued))


def size_of(requests: Iterable[Any]) -> RequestSize:
    pixels = frame_pixels = inputs = 0
    for request in requests:
        prompts = len(request.prompt) if isinstance(request.prompt, list) else 1
        sides = request.width or _UNKNOWN_SIDE, request.height or _UNKNOWN_SIDE
        frame = _product(prompts, *sides, request.num_outputs_per_prompt)
        pixels, frame_pixels = pixels + _product(frame, request.num_frames), frame_pixels + frame
        for paths in (request.image_path, request.video_path):
            inputs += len(paths) if isinstance(paths, list) else paths is not None
    return RequestSize(pixels, frame_pixels, inputs)


def _product(*factors: object) -> int:
    return math.prod(factor for factor in factors if isinstance(factor, int) and factor)
