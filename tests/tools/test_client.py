"""What the client sends, where no server's answer would show it."""

import io

from PIL import Image

from sglang_chunkflow.tools.client import Request, Shape, _gradient


def test_a_new_prompt_brings_a_new_input_image_which_no_server_has_cached():
    first, again, other = (_gradient(Request(Shape(96, 64), 1, prompt=text)) for text in "aab")
    assert first == again != other
    assert Image.open(io.BytesIO(first)).size == (96, 64)
