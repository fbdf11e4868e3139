"""What each extra needs, read from forebay's own metadata, and how to install it."""

import re
import shlex

from forebay._errors import ConfigError

_LEAST = re.compile(r"([\w-]+).*>=([\d.]+)")


def how_to_install(extra: str) -> str:
    """A command that names the extra's own packages.

    It never names forebay: whatever a registry holds under that name need not be this project.
    """
    if requirements := _requirements(extra):
        return shlex.join(["pip", "install", *requirements])
    return f"in a clone of forebay, run pip install '.[{extra}]'"


def refuse_outdated(extra: str, package: str) -> None:
    """An application often has its driver already, and an older one lacks parts that the adapter uses."""
    from importlib import metadata

    for found in filter(None, map(_LEAST.match, _requirements(extra))):
        if found[1] != package:
            continue
        try:
            installed = metadata.version(package)
        except metadata.PackageNotFoundError:
            return
        if _numbers(installed) < _numbers(found[2]):
            raise ConfigError(
                f"forebay needs {package} {found[2]}, and {installed} is installed: {how_to_install(extra)}"
            )


def _requirements(extra: str) -> list[str]:
    from importlib import metadata

    try:
        marked = [requirement.partition(";") for requirement in metadata.requires("forebay") or []]
    except metadata.PackageNotFoundError:
        return []
    return [name.strip() for name, _, marker in marked if marker.strip() == f"extra == {extra!r}"]


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]
