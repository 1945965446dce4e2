"""Whether SGLang, as installed here, would load the plugin and let it hook every target."""

import pkgutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import entry_points

from sglang_chunkflow.integration import plugin, targets, versions


@dataclass(frozen=True)
class Hooks:
    """Whether the plugin would load into the installed SGLang, and find what it hooks."""

    sglang_version: str
    # How many installed packages offer the plugin. SGLang needs exactly one.
    entry_points: int
    # The names in SGLANG_PLUGINS, or `None` where it leaves every plugin on.
    allowed_plugins: tuple[str, ...] | None
    targets: int
    # Each target that is missing, or whose hook is, with the error.
    unresolved: dict[str, str]
    load_error: str | None
    auto_numa_bind: bool
    numa_bind_needs_numactl: bool
    # The supported release that its source is nearest to, and the names in which the two differ.
    nearest_release: str = ""
    differing: tuple[str, ...] = ()


def hooked_names(*modules: object) -> dict[str, str]:
    """The rows of every table in these modules."""
    values = (value for module in modules for name, value in vars(module).items() if name.isupper())
    return {row: table[row] for table in values if isinstance(table, dict) for row in table}


def unresolved_targets(hooked: Mapping[str, str]) -> dict[str, str]:
    errors = {}
    for target, hook in hooked.items():
        owner, _, attribute = target.rpartition(".")
        try:
            getattr(pkgutil.resolve_name(owner), attribute)
            pkgutil.resolve_name(f"{__package__}.{hook}")
        except Exception as error:  # Importing a module can raise anything.
            errors[target] = f"{type(error).__name__}: {error}"
    return errors


def inspect_hooks() -> Hooks:
    """This loads plugins and imports most of SGLang, so give it a process of its own."""
    from sglang.multimodal_gen.runtime.platforms import plugins
    from sglang.srt.environ import envs
    from sglang.version import __version__

    load_error = None
    try:
        plugins.apply_plugin_hooks()
        plugin.check_entry()
    except Exception as error:
        load_error = str(error)
    allowed = envs.SGLANG_PLUGINS.get()
    nearest, differing = versions.compare(__version__)
    hooked = hooked_names(targets)
    with suppress(ImportError):  # Of an SGLang that differs, which is reported.
        hooked |= hooked_names(versions.module_of(nearest))
    return Hooks(
        sglang_version=__version__,
        entry_points=len(entry_points(group=plugins.GENERAL_PLUGINS_GROUP, name="chunkflow")),
        allowed_plugins=tuple(name.strip() for name in allowed.split(",")) if allowed else None,
        targets=len(hooked),
        unresolved=unresolved_targets(hooked),
        load_error=load_error,
        auto_numa_bind=envs.SGLANG_AUTO_NUMA_BIND.get(),
        numa_bind_needs_numactl=envs.SGLANG_NUMA_BIND_V2.get(),
        nearest_release=nearest,
        differing=tuple(differing),
    )
