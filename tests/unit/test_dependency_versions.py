"""The dependency ranges in pyproject.toml agree with constraints.txt."""

import tomllib

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from support import REPOSITORY


def test_lower_bounds_equal_tested_versions():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    constraints = map(Requirement, (REPOSITORY / "constraints.txt").read_text().splitlines())
    tested_versions = {pin.name: str(pin.specifier).removeprefix("==") for pin in constraints}
    for requirement in map(Requirement, project["dependencies"]):
        tested_version = tested_versions[canonicalize_name(requirement.name)]
        assert f">={tested_version}" in str(requirement.specifier).split(",")
