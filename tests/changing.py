"""Interleaves calls with drawn changes of a model, and compares each call with a stock copy that has the same changes.

For a long run: python -m tests.changing 5000 [FIRST_SEED]
"""

import contextlib
import copy
import functools
import logging
import random
import sys
import warnings
from collections import Counter
from types import MethodType, SimpleNamespace
from unittest import mock

import torch
import transformers
from accelerate.hooks import ModelHook, add_hook_to_module
from peft import LoraConfig, inject_adapter_in_model
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import hf_paged
from tests.support.models import VOCAB, assert_route, assert_same, padded, tiny
from tests.support.ties import TIE, is_rounding_tie

FAMILIES = {
    "llama": {},
    "qwen3": {},
    "gemma": {},
    "mistral": {"sliding_window": 6},
    "gpt2": {},
    "mixtral": {"num_local_experts": 2, "num_experts_per_tok": 2},
}
CHANGES_PER_SEQUENCE = 3
ROUTES = ("continuous", "lockstep", "cache", "stock")

original = functools.cache(lambda family: tiny(family, **FAMILIES[family]))


class Twins:
    """A stock model and an enabled one, and what must step down for as long as it lasts."""

    def __init__(self, rng, stack):
        self.rng, self.stack = rng, stack
        self.family = rng.choice(list(FAMILIES))
        self.models = self.stock, self.paged = [copy.deepcopy(original(self.family)) for _ in range(2)]
        self.stem = [rng.randrange(3, VOCAB) for _ in range(10)]
        self.steering = SimpleNamespace(vector=torch.zeros(32))
        self.undoable = []  # each a function that undoes a change, and the route that the change forces
        self.around_calls = contextlib.nullcontext
        self.shared_weights = None  # those of the last call that left prefixes

    def each(self, change):
        seed = self.rng.randrange(2**31)
        with torch.no_grad():
            for model in self.models:
                torch.manual_seed(seed)
                change(model, random.Random(seed))

    def patch(self, patcher, route="continuous"):
        patcher.start()
        self.stack.callback(patcher.stop)
        self.undoable.append((patcher.stop, route))


def block(model, rng):
    """One of the decoder layers, without its wrappers."""
    layers = model.transformer.h if hasattr(model, "transformer") else model.model.layers
    return layers[rng.randrange(len(layers))]


def matrix(model, rng):
    return rng.choice([parameter for parameter in model.parameters() if parameter.ndim > 1])


def inner_mlp(layer):
    mlp = layer.mlp
    while isinstance(mlp, Wrapper):
        mlp = mlp.inner
    return mlp


# Changes of one model, which never cost it its route


def load_checkpoint(model, rng):
    state = {name: torch.randn_like(value) * 0.3 + (value.ndim == 1) for name, value in model.state_dict().items()}
    model.load_state_dict(state, assign=rng.random() < 0.5)


def blank_a_matrix(model, rng):
    rng.choice([parameter for parameter in block(model, rng).parameters() if parameter.ndim > 1][:3]).zero_()


def edit_a_row(model, rng):
    weight = matrix(model, rng).data
    weight.select(dim := rng.choice([-1, -2]), rng.randrange(weight.shape[dim])).normal_(0, 1)


def edit_a_value(model, rng):
    weight = matrix(model, rng)
    weight[tuple(rng.randrange(size) for size in weight.shape)] += 2


def any_tensor(model, rng):
    """A view that has no version: through `.data` or NumPy. Each is as likely as another, a norm's or a buffer too."""
    tensor = rng.choice([each for each in (*model.parameters(), *model.buffers()) if each.is_floating_point()])
    tensor = torch.from_numpy(tensor.detach().numpy()) if rng.random() < 0.5 else tensor.data
    return tensor, [tuple(rng.randrange(size) for size in tensor.shape) for _ in range(2)]


def flip_a_bit(model, rng):
    tensor, (place, _) = any_tensor(model, rng)
    tensor.view(torch.int32)[place] ^= 1 << rng.choice([0, 7, 16, 20, 21, 22, 22, 23, 23])


def swap_two_values(model, rng):
    tensor, (first, second) = any_tensor(model, rng)
    tensor[first], tensor[second] = tensor[second].clone(), tensor[first].clone()


def flip_two_signs(model, rng):
    tensor, places = any_tensor(model, rng)
    for place in places:
        tensor[place] *= -1


SMALL_EDITS = flip_a_bit, swap_two_values, flip_two_signs  # each undoes itself


def add_an_adapter(model, rng):
    if not hasattr(model, "peft_config"):
        names = ["c_attn"] if hasattr(model, "transformer") else ["v_proj", "o_proj"]
        config = LoraConfig(r=2, target_modules=names, init_lora_weights=False, fan_in_fan_out=names == ["c_attn"])
        inject_adapter_in_model(config, model).eval()


def swap_data(model, rng):
    weight = matrix(model, rng)
    weight.data = weight.data.flip(-1)


def step_optimizer(model, rng):
    weight = matrix(model, rng)
    weight.grad = torch.randn_like(weight) * (torch.rand_like(weight) < 0.01)
    torch.optim.AdamW([weight], lr=1.0, weight_decay=0.0, fused=rng.random() < 0.7).step()


def replace_head(model, rng):
    for _ in range(2):
        model.lm_head = nn.Linear(32, VOCAB, bias=rng.random() < 0.5)


def prune(model, rng):
    mlp = inner_mlp(block(model, rng))
    if hasattr(mlp, "up_proj"):
        size = max(1, len(mlp.up_proj.weight) - rng.randint(1, 9))
        for linear in (mlp.gate_proj, mlp.up_proj):
            linear.weight.data = linear.weight.data[:size]
        mlp.down_proj.weight.data = mlp.down_proj.weight.data[:, :size]


def change_a_setting(model, rng):
    layer = block(model, rng)
    (layer.attn if hasattr(layer, "attn") else layer.self_attn).scaling = rng.choice([0.1, 0.7])


def swap_mlps(model, rng):
    first, second = block(model, rng), block(model, rng)
    first.mlp, second.mlp = second.mlp, first.mlp


def convert(model, rng):
    model.to(torch.bfloat16).to(torch.float32)


# Changes that bring code


class Wrapper(nn.Module):
    def __init__(self, inner, edit):
        super().__init__()
        self.inner, self.edit = inner, edit

    def forward(self, x):
        return self.edit(self, self.inner(x))


def wrap(twins, edit, route):
    def change(model, rng):
        layer = block(model, rng)
        layer.mlp = Wrapper(layer.mlp, edit)
        wrappers.append(layer.mlp)

    wrappers = []
    twins.each(change)
    twins.undoable.append((lambda: [setattr(wrapper, "edit", lambda _, x: x) for wrapper in wrappers], route))


def steer(twins):
    steering = twins.steering
    wrap(twins, lambda _, x: x + steering.vector, "continuous")


def change_the_steering(twins):
    torch.manual_seed(twins.rng.randrange(2**31))
    if twins.rng.random() < 0.5:
        twins.steering.vector = torch.randn(32)
    else:
        twins.steering.vector.normal_()


def keep_the_last_output(twins):
    def keep(wrapper, x):
        wrapper.last = x
        return x

    wrap(twins, keep, "cache")


def mix_tokens(twins):
    wrap(twins, lambda _, x: x + x.roll(1, 1) / 4, "cache")


def scaled(function, factor):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs) * factor)


def patch_a_class(twins):
    kind = type(inner_mlp(block(twins.stock, twins.rng))) if twins.rng.random() < 0.7 else nn.Linear
    twins.patch(mock.patch.object(kind, "forward", scaled(kind.forward, 1.5)))


def patch_a_function(twins):
    name = twins.rng.choice(["silu", "gelu", "embedding", "layer_norm"])
    twins.patch(mock.patch.object(nn.functional, name, scaled(getattr(nn.functional, name), 0.5)))


def subclass(twins):
    @functools.cache  # one class for both models, so that a later patch of it reaches both
    def gained(base):
        return type("Gained", (base,), {"forward": lambda self, x: base.forward(self, x) * self.gain})

    def change(model, rng):
        mlp = inner_mlp(block(model, rng))
        mlp.__class__ = gained(type(mlp))
        mlp.gain = nn.Parameter(torch.ones(32))

    twins.each(change)


def replace_a_forward(twins):
    def change(model, rng):
        mlp = inner_mlp(block(model, rng))
        mlp.forward = MethodType(lambda self, x: type(self).forward(self, x).tanh(), mlp)

    twins.each(change)


def hook_as_accelerate_does(twins):
    class Negating(ModelHook):
        def post_forward(self, module, output):
            return -output

    twins.each(lambda model, rng: add_hook_to_module(block(model, rng).mlp, Negating(), append=True))


def hook_as_torch_does(twins):
    handles = []
    twins.each(lambda model, rng: handles.append(block(model, rng).mlp.register_forward_hook(lambda *a: a[2] / 2)))
    twins.undoable.append((lambda: [handle.remove() for handle in handles], "lockstep"))


def register_attention(twins):
    def attention(module, query, key, value, *args, **kwargs):
        return sdpa_attention_forward(module, query, key, value * (1 if key.shape[2] < 12 else 0.5), *args, **kwargs)

    twins.patch(mock.patch.dict(transformers.AttentionInterface._global_mapping, sdpa=attention), "cache")


def register_experts(twins):
    if twins.family == "mixtral":
        table = transformers.integrations.moe.ExpertsInterface._global_mapping
        twins.patch(mock.patch.dict(table, {name: scaled(function, 2) for name, function in table.items()}))


def prepare_other_inputs(twins):
    prepare = transformers.GenerationMixin.prepare_inputs_for_generation

    @functools.wraps(prepare)
    def halving(*args, **kwargs):
        inputs = prepare(*args, **kwargs)
        return inputs | {"position_ids": inputs["position_ids"] // 2}

    twins.patch(mock.patch.object(transformers.GenerationMixin, "prepare_inputs_for_generation", halving), "stock")


class Clipping(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return result.clamp(max=0.3) if func is nn.functional.embedding else result


def enter_a_mode(twins):
    before, twins.around_calls = twins.around_calls, Clipping
    twins.undoable.append((lambda: setattr(twins, "around_calls", before), "stock"))


def undo(twins):
    if twins.undoable:
        twins.undoable.pop()[0]()


def release(twins):
    hf_paged.release(twins.paged)


def edit_for_one_call(twins):
    edit, seed = twins.rng.choice(SMALL_EDITS), twins.rng.random()
    twins.each(lambda model, _: edit(model, random.Random(seed)))
    compare(twins, stem=twins.rng.choice([twins.stem, twins.stem[:2]]))
    twins.each(lambda model, _: edit(model, random.Random(seed)))


def change_nothing(twins):
    """The same call again finds its prefix."""
    compare(twins)
    before = hf_paged.stats(twins.paged).cached_tokens
    assert compare(twins) in ("cache", "stock", TIE) or hf_paged.stats(twins.paged).cached_tokens > before


def of_each(change):
    return functools.wraps(change)(lambda twins: twins.each(change))


CHANGES = [
    *map(of_each, (load_checkpoint, blank_a_matrix, edit_a_row, edit_a_value, swap_data, step_optimizer)),
    *map(of_each, (*SMALL_EDITS, *SMALL_EDITS, add_an_adapter, add_an_adapter)),
    *(edit_for_one_call, edit_for_one_call, edit_for_one_call, change_nothing, change_nothing),
    *map(of_each, (replace_head, prune, change_a_setting, swap_mlps, convert)),
    *(steer, steer, change_the_steering, change_the_steering, keep_the_last_output, mix_tokens, patch_a_class),
    *(patch_a_function, subclass, replace_a_forward, hook_as_accelerate_does, hook_as_torch_does),
    *(register_attention, register_experts, prepare_other_inputs, enter_a_mode, undo, undo, undo, release),
]


def compare(twins, stem=None):
    """Make one call on both. Its prompts share a stem with all earlier ones, so stale prefixes would be found."""
    rng = twins.rng
    rows = [
        (stem or twins.stem) + [rng.randrange(3, VOCAB) for _ in range(rng.randint(1, 4))]
        for _ in range(rng.randint(1, 2))
    ]
    route = rng.choice(["continuous", "continuous", "lockstep"])
    call = padded(rows) | {"max_new_tokens": 3, "num_beams": 2 if rng.random() < 0.1 else 1}
    call |= {"return_dict_in_generate": True, "output_logits": True} if route == "lockstep" else {}
    route = max([route, *(forced for _, forced in twins.undoable)], key=ROUTES.index)

    def generate(model):
        with twins.around_calls():
            return model.generate(**call)

    expected = generate(twins.stock)
    cached, actual = hf_paged.stats(twins.paged).cached_tokens, generate(twins.paged)
    # A flipped bit seldom changes a token. So the stem must not be found at all, unless these very bytes computed it.
    weights = [each.detach().numpy().tobytes() for each in (*twins.stock.parameters(), *twins.stock.buffers())]
    is_found = hf_paged.stats(twins.paged).cached_tokens > cached and len(rows) == 1
    assert not is_found or weights == twins.shared_weights, "it found the KV of other weights"
    if route in ROUTES[:2] and (route == "lockstep" or max(map(len, rows)) >= 4):
        twins.shared_weights = weights
    assert_route(twins.paged, route)
    try:
        assert_same(actual, expected)
    except AssertionError:
        if not is_rounding_tie(lambda: generate(twins.stock), actual, call["num_beams"] > 1):
            raise
        return TIE
    return route


def run_sequence(seed):
    """Return what became of each call."""
    with contextlib.ExitStack() as stack:
        twins = Twins(random.Random(seed), stack)
        changes = twins.rng.choices(CHANGES, k=CHANGES_PER_SEQUENCE)
        starts_blank = twins.rng.random() < 0.15
        try:
            if starts_blank:
                nn.utils.vector_to_parameters(torch.zeros(twins.paged.num_parameters()), twins.paged.parameters())
            hf_paged.enable(twins.paged, block_size=4, max_batch_tokens=twins.rng.choice([None, 7]))
            if starts_blank:
                twins.paged.load_state_dict(twins.stock.state_dict())
            results = [compare(twins)]
            for change in changes:
                change(twins)
                results.append(compare(twins))
        except Exception as error:
            raise AssertionError(f"seed {seed}: {twins.family} {[change.__name__ for change in changes]}") from error
        return results


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    counts, first = Counter(), int(sys.argv[2]) if len(sys.argv) > 2 else 0
    for seed in range(first, first + int(sys.argv[1])):
        try:
            counts.update(run_sequence(seed))
        except AssertionError as difference:
            counts["DIFFERENT"] += 1
            print(difference, repr(difference.__cause__), sep="\n", flush=True)
    print(dict(counts))
    sys.exit(bool(counts["DIFFERENT"]))
