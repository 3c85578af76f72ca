"""What makes a job's answers, as `OUTPUT.job.json` records it, and how two such records differ."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from transformers.utils import cached_file

from hf_paged.jobs.prompts import SAMPLING_ONLY
from hf_paged.jobs.records import JobError

FORMAT = 2
FORMAT_1_FILES = (
    *("*.safetensors", "*.bin", "*config.json", "tokenizer*", "vocab.*", "merges.txt", "*.jinja", "*.model", "*.py"),
)
MODEL_FILES = (
    *FORMAT_1_FILES,
    *("*.index.json", "added_tokens.json", "special_tokens_map.json", "tekken.json", "*.tiktoken", "*.spm"),
    *("chat_template.json", "additional_chat_templates/*"),
)
CONFIGS_WITH_CODE = ("config.json", "tokenizer_config.json", "preprocessor_config.json")
TRAINING_FILES = ("training_args.bin", "optimizer.bin", "scheduler.bin")

Source = str | dict[str, str]  # a name on the Hub with its commit, or the digest of each file in a folder


class Identity:
    def __init__(self, model: str, adapters: dict[str, str], settings: dict[str, Any]) -> None:
        self._sources = {"model": _identify(model)}
        self._sources |= {f"adapter {name}": _identify(path) for name, path in adapters.items()}
        if base := _base_of(model):
            self._sources["base model"] = _identify(base)
        configs = (_find(name, file) for name in (model, base or model) for file in CONFIGS_WITH_CODE)
        has_code = any(b'"auto_map"' in Path(path).read_bytes() for path in filter(None, configs))
        self._settings = settings | {"trust_remote_code": (has_code and settings["trust_remote_code"]) or None}

    def record(self) -> dict[str, Any]:
        """Python counts only in a model that brings its own code, and not in the scripts beside another."""
        ignored = (*TRAINING_FILES, *([] if self._settings["trust_remote_code"] else ["*.py"]))
        models = {
            part: own if isinstance(own, str) else {n: d for n, d in own.items() if not _matches(n, ignored)}
            for part, own in self._sources.items()
        }
        return {"format": FORMAT, "models": models, "settings": _effective(self._settings)}

    def differences(self, stored: dict[str, Any], path: Path) -> list[str]:
        if stored.get("format") == 1:
            stored = self._migrated(stored)
        if stored.get("format") != FORMAT:
            raise JobError(f"{path} has format {stored.get('format')}, and this release reads up to {FORMAT}: upgrade")
        own = self.record()
        old, new = stored["settings"], own["settings"]
        changed = [name for name in old | new if json.dumps(old.get(name)) != json.dumps(new.get(name))]
        # A job that does not say what becomes of a final answer has no row with one.
        changed = [name for name in changed if name != "final_answer" or (name in old and name in new)]
        details = [f"{name} was {old.get(name)!r:.80}, and is {new.get(name)!r:.80}" for name in changed]
        return [*_other_models(stored["models"], own["models"]), *details]

    def _migrated(self, stored: dict[str, Any]) -> dict[str, Any]:
        """Format 1 has one digest for some of a folder's files, and knows no base model."""
        settings, models = dict(stored["settings"]), self.record()["models"]
        parts = ["model", *(f"adapter {name}" for name in settings.pop("adapters", ()))]
        known = {"base model": models["base model"]} if "base model" in models else {}
        for part, digest in zip(parts, stored["model"], strict=True):
            known[part] = models[part] if _format_1_digest(self._sources.get(part, "")) == digest else digest
        settings |= {"format": None, "encoding": None, "final_answer": "continue"}
        settings["trust_remote_code"] = self._settings["trust_remote_code"]
        return {"format": FORMAT, "models": known, "settings": _effective(settings)}


def _effective(settings: dict[str, Any]) -> dict[str, Any]:
    """Leave out those that are not set, or that change no answer of this job."""
    is_greedy = not settings["do_sample"] and not settings.get("settings_column")
    unused = (*SAMPLING_ONLY, "seed", "temperature") if is_greedy else ()
    settings = settings | {"chat": bool(settings.get("chat") or settings.get("system"))}
    return {name: value for name, value in settings.items() if value is not None and name not in unused}


def _other_models(old: dict[str, Source], new: dict[str, Source]) -> Iterator[str]:
    for part in old | new:
        before, now = old.get(part), new.get(part)
        if isinstance(before, dict) and isinstance(now, dict):
            if files := [name for name in before | now if before.get(name) != now.get(name)]:
                yield f"another {part}, with other contents in {', '.join(files):.200}"
        elif before != now:
            was, its = ("a folder" if isinstance(each, dict) else each or "none" for each in (before, now))
            yield f"another {part}: it was {was}, and is {its}"


def _identify(model: str) -> Source:
    if not (folder := Path(model)).is_dir():
        found = filter(None, (_find(model, name) for name in ("config.json", "adapter_config.json")))
        return f"{model}@{Path(next(found, '')).parent.name}"
    digests = {}
    for path in sorted({path for pattern in MODEL_FILES for path in folder.glob(pattern) if path.is_file()}):
        with path.open("rb") as file:
            digests[path.relative_to(folder).as_posix()] = hashlib.file_digest(file, "sha256").hexdigest()
    return digests


def _base_of(model: str) -> str | None:
    """The model that Transformers loads under an adapter."""
    if _find(model, "config.json") or not (config := _find(model, "adapter_config.json")):
        return None
    return str(json.loads(Path(config).read_bytes()).get("base_model_name_or_path") or "") or None


def _find(model: str, name: str) -> str | None:
    path: str | None = cached_file(model, name, _raise_exceptions_for_missing_entries=False)
    return path


def _format_1_digest(source: Source) -> str:
    if isinstance(source, str):
        return source
    names = [name for name in source if "/" not in name and _matches(name, FORMAT_1_FILES)]
    return hashlib.sha256(b"".join(name.encode() + bytes.fromhex(source[name]) for name in names)).hexdigest()


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)
