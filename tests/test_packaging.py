"""What an install holds. The tests run on the checkout, which would hide a package that the wheel leaves out."""

import tomllib
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_the_wheel_holds_every_package():
    wheel = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    packages = {
        ".".join([name, *file.parent.relative_to(ROOT / folder).parts])
        for name, folder in wheel["package-dir"].items()
        for file in (ROOT / folder).rglob("*.py")
    }
    assert set(wheel["packages"]) == packages
