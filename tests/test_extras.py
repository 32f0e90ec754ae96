from dataclasses import dataclass, field
from importlib.metadata import version

import pytest

from eventsink.extras import UnsupportedVersionError, require_names


@dataclass
class Fields:
    _items: list = field(default_factory=list)


class Runtime(Fields):
    def __init__(self):
        self._state = None

    def _step(self): ...


def test_methods_fields_and_attributes_of_instances_count_as_present():
    names = [f"{__name__}:Runtime.{name}" for name in ("_step", "_items", "_state")]
    assert require_names("pytest", "pytest:fixture", *names) is None


@pytest.mark.parametrize("name", ["pytest._gone:name", "pytest:_gone", "pytest:Gone.name", "pytest:Item._gone"])
def test_a_missing_name_is_reported_with_the_installed_version(name):
    with pytest.raises(UnsupportedVersionError, match=f"pytest {version('pytest')}, which lacks {name}. Upgrade"):
        require_names("pytest", "pytest:fixture", name)
