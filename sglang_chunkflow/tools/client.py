"""The HTTP requests that a user would send."""

import base64
import io
import re
import time
import zlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import httpx
import msgspec

from sglang_chunkflow.errors import ChunkFlowError, parse_as, says_out_of_memory
from sglang_chunkflow.stats import STATS_ROUTE, RankStats
from sglang_chunkflow.tools.text import parse_size

HOST = "127.0.0.1"
DEFAULT_VIDEO_FRAMES = 17
# A job is polled often enough to time it within 20 ms or 0.5%.
_POLL_S, _POLL_SHARE = 0.02, 0.005
_CAUSE = re.compile(r"(?:Error executing [^:\n]*|OutOfMemoryError): ([^\x1b\n]+)")


class ServerError(Exception):
    """A server did not start, or did not answer a request."""

    @property
    def out_of_memory(self) -> bool:
        return says_out_of_memory(str(self))


@dataclass(frozen=True)
class Shape:
    """An output's size in pixels, and in frames for a video."""

    width: int
    height: int
    frames: int | None = None

    @classmethod
    def parse(cls, text: str) -> "Shape":
        return cls(*parse_as("--request", text, parse_size))

    def __str__(self) -> str:
        return "x".join(str(n) for n in (self.width, self.height, self.frames) if n)


@dataclass(frozen=True)
class Request:
    """One image or video to ask a server for."""

    shape: Shape
    steps: int
    seed: int = 0
    prompt: str = "A lighthouse in a storm"


class Client:
    """A connection to one server, which takes `key` on its guarded routes and writes `log`."""

    def __init__(self, port: int, key: str, log: Path) -> None:
        self._log = log
        self.http = httpx.Client(
            base_url=f"http://{HOST}:{port}",
            headers={"Authorization": f"Bearer {key}"},
            timeout=None,
            trust_env=False,  # A proxy from the environment must never see loopback traffic.
        )

    def close(self) -> None:
        self.http.close()

    def is_healthy(self) -> bool:
        try:
            return self.http.get("/health", timeout=5).is_success
        except httpx.TransportError:
            return False

    @cached_property
    def _model(self) -> dict[str, Any]:
        return self._call("GET", "/model_info").json()

    @property
    def makes_images(self) -> bool:
        return self._model["is_image_gen"]

    def stats(self) -> list[RankStats]:
        return msgspec.convert(self._call("GET", STATS_ROUTE).json()["ranks"], list[RankStats])

    def generate(self, request: Request, **fields: object) -> bytes:
        """The image or video file. `fields` are further ones for the request's body.

        A model that needs an input image gets a gradient, in a colour that the prompt sets.
        """
        logged = self._log.stat().st_size
        try:
            return self._generate(request, fields)
        except ServerError as error:
            # SGLang 1.0.1 tells its clients no cause, and neither release does if a worker dies.
            causes = _CAUSE.findall(self._log.read_bytes()[logged:].decode(errors="replace"))
            if not causes or causes[0] in str(error):
                raise
            raise ServerError(f"{error}: {causes[0]}") from error

    def _generate(self, request: Request, fields: dict[str, object]) -> bytes:
        shape = request.shape
        body = {
            "prompt": request.prompt,
            "size": f"{shape.width}x{shape.height}",
            "num_inference_steps": request.steps,
            "seed": request.seed,
            **fields,
        }
        image = _gradient(request) if self._model["task_type"] in ("I2V", "I2I") else None
        if not self.makes_images:
            if image:
                body["reference_url"] = f"data:image/png;base64,{base64.b64encode(image).decode()}"
            return self._video({**body, "num_frames": shape.frames or DEFAULT_VIDEO_FRAMES})
        if (shape.frames or 1) > 1:
            raise ChunkFlowError(f"--request {shape}: this model makes images; drop the frames.")
        body |= {"response_format": "b64_json", "output_format": "png"}
        if image:
            files = {"image": ("input.png", image)}
            reply = self._call("POST", "/v1/images/edits", data=body, files=files)
        else:
            reply = self._call("POST", "/v1/images/generations", json=body)
        return base64.b64decode(reply.json()["data"][0]["b64_json"])

    def _video(self, body: dict[str, Any]) -> bytes:
        started = time.monotonic()
        job = self._call("POST", "/v1/videos", json=body).json()
        while job["status"] != "completed":
            if job["status"] == "failed":
                raise ServerError(str((job.get("error") or {}).get("message", "the job failed")))
            time.sleep(max(_POLL_S, _POLL_SHARE * (time.monotonic() - started)))
            job = self._call("GET", f"/v1/videos/{job['id']}").json()
        return self._call("GET", f"/v1/videos/{job['id']}/content").content

    def _call(self, method: str, route: str, **body: Any) -> httpx.Response:
        try:
            response = self.http.request(method, route, **body)
        except httpx.TransportError as error:
            raise ServerError(f"{method} {route}: {error!r}") from error
        if not response.is_success:
            raise ServerError(f"{method} {route}: {response.status_code} {response.text}")
        return response


def _gradient(request: Request) -> bytes:
    """SGLang 1.0.1 does not encode an image twice, so a new prompt must bring a new one."""
    from PIL import Image, ImageOps

    shape, file = request.shape, io.BytesIO()
    colour = f"#{zlib.crc32(request.prompt.encode()) & 0xFFFFFF:06x}"
    image = Image.radial_gradient("L").resize((shape.width, shape.height))
    ImageOps.colorize(image, colour, "white").save(file, "png")
    return file.getvalue()
