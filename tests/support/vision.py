"""Calls with random images for tiny vision-language models, laid out as their processors would."""

import inspect

import numpy as np
import torch
import transformers
from PIL import Image
from torch.utils._pytree import tree_leaves

from tests.support.models import PAD, byte_tokenizer, padded, prompts, tiny

FIRST_SPECIAL = 80  # the tokens from here on mark images and the like
# For beams and samples, stock 5.17 repeats each image by itself, and so mixes up the images of a row that has several.
MOST_REPEATED_IMAGES = 1 if transformers.__version__.startswith("5.17.") else None


def layouts(config, image):
    """The arguments that this image might have. Where sizes may differ, its number decides its size."""
    vision, generator = config.vision_config, torch.Generator().manual_seed(image)
    size, patch = (torch.tensor(getattr(vision, name, 4)).max().item() for name in ("image_size", "patch_size"))

    def pixels(*shape):
        return {"pixel_values": torch.randn(shape, generator=generator)}

    height, width = 4, 4 + 2 * (image % 2)
    grid = {"image_grid_thw": torch.tensor([[1, height, width]])}
    yield pixels(height * width, 3 * getattr(vision, "temporal_patch_size", 1) * patch**2) | grid
    yield pixels(height * width, 3, patch, patch) | grid
    shapes = {"spatial_shapes": torch.tensor([[4, 4]]), "pixel_attention_mask": torch.ones(1, 16, dtype=torch.int32)}
    yield pixels(1, 16, 3 * patch**2) | shapes
    yield pixels(1, 3, size, size)
    yield pixels(1, 2, 3, size, size)
    yield pixels(1, 3, size, size) | {"image_sizes": torch.tensor([[size, size]])}
    yield pixels(1, 2, 3, size, size) | {"image_sizes": torch.tensor([[size, size]])}


@torch.no_grad()
def image_inputs(model, image):
    """The first layout that the vision tower takes, and the number of tokens that it gives."""
    tower, failure = model.base_model.get_image_features, LookupError("no layout of an image fits")
    for arguments in layouts(model.config, image):
        arguments = {name: tensor.to(model.device) for name, tensor in arguments.items()}
        if arguments.keys() <= inspect.signature(tower).parameters.keys():
            try:
                features = tower(**arguments, return_dict=True).pooler_output
                return arguments, sum(tensor.shape[:-1].numel() for tensor in tree_leaves(features))
            except Exception as error:
                failure = error
    raise failure


def with_images(model, rows, side="left", pad=PAD):
    """Each row is a list of tokens, among which a tuple stands for the images with its numbers."""
    config, images, tokens = model.config, [], [[] for _ in rows]
    start = getattr(config, "vision_start_token_id", 3)
    for row, own in zip(rows, tokens, strict=True):
        for item in row:
            own += [] if isinstance(item, tuple) else [3 + (item - 3) % (FIRST_SPECIAL - 3)]
            for arguments, count in (image_inputs(model, n) for n in (item if isinstance(item, tuple) else ())):
                images.append(arguments)
                own += [start, *[config.image_token_id] * count, 4]
    inputs = padded(tokens, side, pad)
    inputs |= {name: torch.cat([each[name] for each in images]) for name in (images or [{}])[0]}
    parameters = inspect.signature(type(model).forward).parameters
    for name in {"mm_token_type_ids", "token_type_ids"} & parameters.keys():
        inputs[name] = (inputs["input_ids"] == config.image_token_id).long()
    return inputs


def image_batch(model, *rows, seed=0):
    """Each row is a number of tokens, which all rows share, then its images' numbers, and then more of its own."""
    (head,), tails = prompts(99, seed=99), prompts(*(after for *_, after in rows), seed=seed)
    return with_images(model, [[*head[:n], tuple(own), *tail] for (n, own, _), tail in zip(rows, tails, strict=True)])


def tiny_llava():
    """A model with its processor, whose tokens are bytes. An image takes 16 of them."""
    tokenizer = byte_tokenizer(pad=True)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    template = (
        "{% for m in messages %}<s>{{ m.role }}: {% for part in m.content %}"
        "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}</s>{% endfor %}"
        "{% if add_generation_prompt %}<s>assistant: {% endif %}"
    )
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
    settings = {"patch_size": 4, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
    processor = transformers.LlavaProcessor(images, tokenizer, chat_template=template, **settings)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision = transformers.CLIPVisionConfig(**sizes, image_size=16, patch_size=4)
    config = transformers.LlavaConfig(vision_config=vision, text_config=tiny(vocab_size=260).config, image_token_id=259)
    return transformers.LlavaForConditionalGeneration(config).eval(), processor


def picture(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (20, 24, 3), dtype=np.uint8))


def chat(text, *images):
    parts = [{"type": "image", "image": image} for image in images]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]
