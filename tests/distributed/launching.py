"""Starts real processes on loopback, in a folder that holds a tiny model."""

import contextlib
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import psutil
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from tests.support.models import VOCAB, tiny

ROOT = Path(__file__).parents[2]
WORDS = ["<pad>", "<s>", "</s>", "one", "two", "three", "four", "five", "six"]
WORDS += [f"w{index}" for index in range(len(WORDS), VOCAB + 1)]  # an even count, to split between two ranks


def save_model(folder):
    tiny(vocab_size=len(WORDS)).save_pretrained(folder / "model")
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder / "model")
    return folder


def stock_completions(folder, prompts):
    model, tokenizer = (kind.from_pretrained(folder / "model") for kind in (AutoModelForCausalLM, AutoTokenizer))
    inputs = tokenizer(prompts, return_tensors="pt", padding=True, padding_side="left")
    output = model.generate(**inputs, max_new_tokens=8)
    texts = tokenizer.batch_decode(output, skip_special_tokens=True)
    return [text.removeprefix(prompt) for text, prompt in zip(texts, prompts, strict=True)]


def recipe(heading):
    """The Python block under a heading of the docs."""
    section = (ROOT / "docs/internals/scaling.md").read_text().split(f"\n## {heading}\n")[1]
    return re.search(r"```python\n(.*?)```", section, re.DOTALL)[1]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(folder, module, *arguments):
    address = ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={free_port()}"]
    return python(folder, "-m", "torch.distributed.run", "--nproc-per-node=2", *address, "-m", module, *arguments)


def python(folder, *arguments, timeout=400):
    """Return what it prints. Nothing that it has started outlives a timeout."""
    inherited = [os.path.abspath(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([*inherited, str(ROOT)]),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "CUDA_VISIBLE_DEVICES": "",
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
    }
    command, pipe = [sys.executable, *arguments], subprocess.PIPE
    with subprocess.Popen(command, cwd=folder, env=environment, stdout=pipe, stderr=pipe, text=True) as process:
        try:
            output, errors = process.communicate(timeout=timeout)
        except BaseException:
            launcher = psutil.Process(process.pid)
            for started in [*launcher.children(recursive=True), launcher]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    started.kill()
            raise
    assert process.returncode == 0, f"{output[-2000:]}\n{errors[-6000:]}"
    return output
