"""The installed release of SGLang, and marks for tests of what only one has."""

from importlib.metadata import version

import pytest

RELEASE = version("sglang").partition("+")[0]


def only_on(release):
    return pytest.mark.skipif(release != RELEASE, reason=f"particular to SGLang {release}")
