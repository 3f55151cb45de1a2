"""Knows the installed versions of the main libraries, and the newest ones that transplant's tests have run with."""

import functools
import platform
import re
from importlib import metadata

NEWEST_TESTED = {"torch": (2, 16), "tensorflow": (2, 22), "keras": (3, 16), "ai-edge-litert": (2, 4)}


@functools.cache
def installed() -> dict[str, str]:
    """Return the version of transplant and of each main library that is installed, without importing any."""
    versions = {}
    for name in ("torch-transplant", "torch-transplant-serving", *NEWEST_TESTED, "numpy"):
        distributions = list(metadata.distributions(name=name))
        if distributions:
            versions[name] = distributions[0].version
    return versions


def describe_installation() -> str:
    """Return the versions and the platform in one line, as a bug report needs them."""
    libraries = ", ".join(f"{name} {version}" for name, version in installed().items())
    return f"{libraries}, Python {platform.python_version()} on {platform.system()} {platform.machine()}"


def version_numbers(version: str) -> tuple[int, ...]:
    """Return the numbers in a version, for comparing versions: "2.14.1+cpu" gives (2, 14, 1)."""
    return tuple(map(int, re.findall(r"\d+", version)))


def release_of(name: str) -> tuple[int, ...]:
    """Return the major and minor version of an installed library."""
    return version_numbers(installed()[name])[:2]


def newer_than_tested() -> list[str]:
    """Return a note for the report if any library is newer than the tested version, or else an empty list."""
    newer = [
        f"{name} {version}"
        for name, version in installed().items()
        if name in NEWEST_TESTED and release_of(name) > NEWEST_TESTED[name]
    ]
    if not newer:
        return []
    return [
        f"transplant has not been tested with these newer versions: {', '.join(newer)}. The result is checked as usual."
    ]
