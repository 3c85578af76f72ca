"""What every benchmark shares: its arguments, the machine's description, and the output."""

import argparse
import json
import platform
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import transformers

import hf_paged
from benchmarks.workloads import MODEL


def parser(description: str | None, dtype: str = "bfloat16") -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    result.add_argument("--model", default=MODEL)
    result.add_argument("--dtype", default=dtype, choices=("float32", "bfloat16", "float16"))
    result.add_argument("--data", type=Path, help="a folder with the public data; made-up prompts without it")
    result.add_argument("--json", type=Path, help="write the results here too")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return result


def load(arguments: argparse.Namespace) -> tuple[Any, Any]:
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=arguments.dtype)
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model, padding_side="left")
    return model.to("cuda" if torch.cuda.is_available() else "cpu"), tokenizer


def enable(model: Any, **options: Any) -> Any:
    """Without speculation, whose gain depends on the text. `benchmarks.speculation` measures that."""
    return hf_paged.enable(model, progress=False, speculate=False, **options)


def machine() -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    names = (
        [line.split(":")[1].strip() for line in info.read_text().splitlines() if "model name" in line]
        if info.exists()
        else []
    )
    return {
        "cpu": f"{names[0] if names else platform.machine()}, {torch.backends.cpu.get_cpu_capability()}",
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "torch": torch.__version__,
        "transformers": transformers.__version__,
    }


def save(arguments: argparse.Namespace, results: Any) -> None:
    if arguments.json:
        about = {"model": arguments.model, "dtype": arguments.dtype, "public_data": arguments.data is not None}
        arguments.json.write_text(json.dumps(about | {"machine": machine(), "results": results}, indent=1) + "\n")


def table(header: list[str], rows: Iterable[list[Any]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)
