"""What is checked before a server's libraries are imported."""

import importlib.util
import os

KEY_VARIABLE = "HF_PAGED_API_KEY"
PACKAGES = {name: name for name in ("fastapi", "uvicorn", "prometheus_client", "llguidance", "jsonschema")} | {
    "PIL": "pillow"
}


def find_key(given: str | None) -> str | None:
    key = os.environ.get(KEY_VARIABLE) if given is None else given
    if key is not None and (not key or key != key.strip()):
        raise ValueError(f"the API key is empty, or has spaces around it: correct it, or unset {KEY_VARIABLE} for none")
    return key


def check_installed() -> None:
    if missing := [package for module, package in PACKAGES.items() if importlib.util.find_spec(module) is None]:
        raise ImportError(f"the server needs more packages: pip install {' '.join(missing)}")
