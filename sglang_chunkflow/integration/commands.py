"""SGLang's own commands, run with plugin hooks applied first."""

import sys
from collections.abc import Sequence


def generate(argv: Sequence[str]) -> None:
    """`sglang generate` parses its flags before it loads plugins, and so rejects ours."""
    from sglang.cli.main import main
    from sglang.multimodal_gen.runtime.platforms.plugins import apply_plugin_hooks

    apply_plugin_hooks()
    sys.argv[1:] = ["generate", *argv]  # SGLang reads it again to learn which flags were given.
    main()
