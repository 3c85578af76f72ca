"""Calls with random images for tiny vision-language models, laid out as their processors would."""

import inspect

import torch
from torch.utils._pytree import tree_leaves

from tests.support.models import padded, prompts

FIRST_SPECIAL = 80  # the tokens from here on mark images and the like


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
        if arguments.keys() <= inspect.signature(tower).parameters.keys():
            try:
                features = tower(**arguments, return_dict=True).pooler_output
                return arguments, sum(tensor.shape[:-1].numel() for tensor in tree_leaves(features))
            except Exception as error:
                failure = error
    raise failure


def image_batch(model, *rows, seed=0):
    """Each row is a number of tokens, then its images by their numbers, and then another number of tokens."""
    config, images, tokens = model.config, [], []
    start = getattr(config, "vision_start_token_id", 3)
    for index, (before, numbers, after) in enumerate(rows):
        head, tail = (
            [3 + t % (FIRST_SPECIAL - 3) for t in prompts(n, seed=s)[0]]
            for n, s in ((before, 99), (after, seed + index))
        )
        for number in numbers:
            arguments, count = image_inputs(model, number)
            images.append(arguments)
            head += [start, *[config.image_token_id] * count, 4]
        tokens.append(head + tail)
    inputs = padded(tokens) | {name: torch.cat([each[name] for each in images]) for name in (images or [{}])[0]}
    parameters = inspect.signature(type(model).forward).parameters
    for name in {"mm_token_type_ids", "token_type_ids"} & parameters.keys():
        inputs[name] = (inputs["input_ids"] == config.image_token_id).long()
    return inputs
