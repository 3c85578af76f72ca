"""Questions on a few images, with a vision-language model: the time of `generate` on inputs that are ready."""

import copy
import statistics
import time
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

import hf_paged
from benchmarks import report

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
NUM_IMAGES, NEW_TOKENS = 2, 24
ASPECTS = ("colours", "shapes", "background", "mood")
FORMS = (
    "Describe the {}.",
    "What is unusual about the {} here?",
    "Name the {} in a few words.",
    "Rate its {}, and say why.",
)


def make_image(seed: int) -> Image.Image:
    patches = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), dtype=np.uint8)
    return Image.fromarray(patches).resize((640, 480), Image.Resampling.BICUBIC)


def make_batches(processor: Any, size: int, model: Any) -> list[dict[str, Any]]:
    questions = [{"type": "text", "text": form.format(aspect)} for form in FORMS for aspect in ASPECTS]
    images = [{"type": "image", "image": make_image(seed)} for seed in range(NUM_IMAGES)]
    chats = [[{"role": "user", "content": [image, question]}] for image in images for question in questions]
    settings = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    encode = partial(processor.apply_chat_template, **settings, processor_kwargs={"padding": True})
    return [encode(chats[start : start + size]).to(model.device, model.dtype) for start in range(0, len(chats), size)]


def seconds(model: Any, batches: list[dict[str, Any]]) -> float:
    start = time.perf_counter()
    for batch in batches:
        model.generate(**batch, do_sample=False, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS).cpu()
    return time.perf_counter() - start


def main() -> None:
    parser = report.parser(__doc__)
    parser.set_defaults(model=MODEL)
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=[8, 32], help="for stock")
    parser.add_argument("--tiles", action="store_true", help="cut each image into tiles, as the processor's default is")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    processor = AutoProcessor.from_pretrained(arguments.model, do_image_splitting=arguments.tiles, padding_side="left")
    stock = AutoModelForImageTextToText.from_pretrained(arguments.model, dtype=arguments.dtype)
    paged = report.enable(copy.deepcopy(stock.to("cuda" if torch.cuda.is_available() else "cpu")))
    runs = {"hf_paged": (paged, make_batches(processor, NUM_IMAGES * len(FORMS) * len(ASPECTS), paged))}
    runs |= {f"stock, {size} rows": (stock, make_batches(processor, size, stock)) for size in arguments.batch_sizes}
    for model in (stock, paged):
        seconds(model, make_batches(processor, 2, model)[:1])
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(arguments.rounds):
        hf_paged.release(paged)
        for name, run in runs.items():
            times[name].append(seconds(*run))
    assert hf_paged.stats(paged).route == "continuous"
    ours, *theirs = medians = [statistics.median(each) for each in times.values()]
    print(report.table([*runs, "Ratio"], [[*(f"{median:.1f} s" for median in medians), f"{min(theirs) / ours:.1f}"]]))
    report.save(arguments, {"seconds": times, "ratio": min(theirs) / ours, "tiles": arguments.tiles})


if __name__ == "__main__":
    main()
