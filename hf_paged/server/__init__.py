"""A server for OpenAI's protocol. Its libraries are imported only when an app is made."""

import copy
import os
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_paged.server.startup import check_installed, find_key

MAX_QUEUE = 1024  # sequences that run or wait


def create_app(
    model: PreTrainedModel | str,
    tokenizer: PreTrainedTokenizerBase | str | None = None,
    *,
    name: str | None = None,
    api_key: str | None = None,
) -> Any:
    """Return an ASGI app that serves this very model: each request sees its weights as they are when it arrives.

    Args:
        model: A model, which is enabled unless it already is, or a name or folder to load.
        tokenizer: A tokenizer or processor, or its name. By default it is loaded from where the model came from.
        name: By which requests ask for the model. The default is the name that it was loaded by, or "default".
        api_key: Guards all but `/health`. The default is the environment's `HF_PAGED_API_KEY`.
    """
    check_installed()
    from hf_paged.server.app import build_app
    from hf_paged.session import Session

    # A tokenizer keeps the padding and truncation of its last call, so its owner's threads must not share it with ours.
    source = os.fspath(model) if isinstance(model, os.PathLike) else model
    return build_app(Session(source, copy.deepcopy(tokenizer)), name, find_key(api_key), MAX_QUEUE)
