"""A server for OpenAI's protocol. Its libraries are imported only when an app is made."""

import copy
import importlib.util
import os
from typing import Any

from hf_paged.text import TextGenerator

MAX_QUEUE = 1024  # sequences that run or wait
KEY_VARIABLE = "HF_PAGED_API_KEY"


def create_app(model: Any, tokenizer: Any = None, *, name: str | None = None, api_key: str | None = None) -> Any:
    """Return an ASGI app that serves this very model: each request sees its weights as they are when it arrives.

    Args:
        model: A model, which is enabled unless it already is, or a name or folder to load.
        tokenizer: A tokenizer or processor, or its name. By default it is loaded from where the model came from.
        name: By which requests ask for the model. The default is the name that it was loaded by, or "default".
        api_key: Guards all but `/health`. The default is the environment's `HF_PAGED_API_KEY`.
    """
    check_installed()
    from hf_paged.server.app import build_app

    # A tokenizer keeps the padding and truncation of its last call, so its owner's threads must not share it with ours.
    return build_app(TextGenerator(model, copy.deepcopy(tokenizer)), name, find_key(api_key), MAX_QUEUE)


def find_key(given: str | None) -> str | None:
    key = os.environ.get(KEY_VARIABLE) if given is None else given
    if key is not None and (not key or key != key.strip()):
        raise ValueError(f"the API key is empty, or has spaces around it: mend it, or unset {KEY_VARIABLE} for none")
    return key


def check_installed() -> None:
    for name in ("fastapi", "uvicorn", "prometheus_client", "llguidance"):
        if importlib.util.find_spec(name) is None:
            raise ImportError(f"the server needs {name}: pip install 'hf-paged[serve]'")
