"""For the build back end: a wheel needs the minor version of torch that it is compiled against."""

import importlib.metadata
from collections.abc import Mapping


def dynamic_metadata(settings: Mapping[str, list[str]], _project: object) -> dict[str, list[str]]:
    major, minor, *_ = importlib.metadata.version("torch").split(".")
    return {"dependencies": [f"torch=={major}.{minor}.*", *settings["others"]]}


def dynamic_wheel(_settings: object) -> dict[str, bool]:
    """So that installers do not take the sdist's requirement for the wheel's."""
    return {"dependencies": True}
