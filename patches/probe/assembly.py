"""Builds the model as the engine runs it: a view, traced in one short forward, with its backends and fusions."""

import functools
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedModel
from transformers.cache_utils import LinearAttentionLayer

from hf_paged.core.blocks import Recurrent, attention_kind
from hf_paged.engine.memory.layer_group import Layer
from hf_paged.errors import NotPageable
from hf_paged.kernels.interface import Backend, LayerSpec
from hf_paged.kernels.selection import select_backend, select_fusions
from hf_paged.options import Options
from hf_paged.patches import compat
from hf_paged.patches.model import adapters
from hf_paged.patches.model.addresses import AddressWatch
from hf_paged.patches.model.attention import ATTENTION_NAME, HAS_MIXERS, EmptyCache, run_view
from hf_paged.patches.model.attention_trace import AttentionTrace
from hf_paged.patches.model.embeddings import MediaForward, media_modules
from hf_paged.patches.model.foreign import is_foreign
from hf_paged.patches.model.latent import Expansion, fold
from hf_paged.patches.model.mixers import Mixer, MixerForward
from hf_paged.patches.model.packed import PackedForward, PackedModel
from hf_paged.patches.model.tokens import input_device, ordinary_tokens, vocabulary_size
from hf_paged.patches.model.view import make_view, walk
from hf_paged.patches.probe import limits, mixer_probe
from hf_paged.patches.probe.audit import Audit
from hf_paged.patches.probe.expansions import find_expansions
from hf_paged.patches.probe.rehearsal import CALL_EVAL
from hf_paged.patches.program.compiler import Compiler, may_get_program
from hf_paged.patches.program.graph import TOKENS
from hf_paged.patches.program.maker import ProgramMaker
from hf_paged.patches.sharding import is_sharded

MAX_SIZE_BESIDE_STOCK = 1.05


def stock_layers(model: PreTrainedModel) -> list[Any]:
    return DynamicCache(config=model.config.get_text_config(decoder=True)).layers


def assemble(
    model: PreTrainedModel,
    options: Options,
    audit: Audit,
    tolerance: float,
    has_dropout: bool = False,
    mixes_adapters: bool = False,
    expansions: Sequence[Expansion] = (),
) -> PackedModel:
    """Without `has_dropout`, that of the attention is left out. Mixers are tried to within `tolerance`."""
    if has_dropout and is_sharded(model):
        raise NotPageable("it is in train mode with dropout, which all its ranks must draw alike", CALL_EVAL)
    mixers = _find_mixers(model, options, audit, tolerance)
    new_view = functools.partial(_paged_view, model, mixers, expansions, mixes_adapters)
    view = new_view(may_get_program)
    attention = str(compat.attention_name(model.config.get_text_config(decoder=True)))
    input_ids = ordinary_tokens(model, 3)[None].to(input_device(model))
    positions = torch.arange(3, device=input_ids.device)[None]

    selects = compat.selects_logits(model)
    is_spread = len({parameter.device for parameter in model.parameters() if not parameter.is_meta}) > 1
    last = {"logits_to_keep": [1] if is_spread else positions[0, 1:2]} if selects else {}
    trace = AttentionTrace(attention != "sdpa", has_dropout, "flash" not in attention)
    output = audit.run(lambda: run_view(view, trace, input_ids, positions, use_cache=False, **last))
    if not trace.calls and (not mixers or any(hasattr(layer, "keys") for layer in stock_layers(model))):
        if audit.culprit is not None:
            raise NotPageable(f"with {audit.culprit.co_qualname}, no call reaches Transformers' attention interface")
        raise NotPageable("it does not use Transformers' attention interface")

    def with_cache(
        view: Any, handler: Any, cache: EmptyCache, position_ids: Tensor | None = positions[:, :2]
    ) -> Tensor:
        arguments = {compat.cache_argument(model): cache, "use_cache": True, **last}
        return run_view(view, handler, input_ids[:, :2], position_ids, **arguments).logits.nan_to_num()

    def logits_at(cache_length: int, position_ids: Tensor | None) -> Tensor:
        return with_cache(view, trace.fresh(), EmptyCache(cache_length), position_ids)

    max_positions = limits.learned_positions(model)
    cache = EmptyCache(1 << 20 if max_positions is None else 1)
    far, unnumbered = with_cache(view, trace.fresh(), cache), input_ids.new_empty(0)
    if options.has_compact_pools and (ratio := _size_beside_stock(trace, cache)) > MAX_SIZE_BESIDE_STOCK:
        scratch = new_view(lambda _: True)
        if not expansions and (
            found := find_expansions(scratch, trace.fresh(), functools.partial(with_cache, scratch))
        ):
            return assemble(model, options, audit, tolerance, has_dropout, mixes_adapters, found)
        raise NotPageable(
            f"its keys and values would take {ratio:.1f} times the memory of what its own cache holds",
            "If a layer such as kv_b_proj expands those, keep adapters, quantization and offloading off it",
        )
    with suppress(AttributeError, TypeError, ValueError):  # it insists on positions
        unnumbered = logits_at(0, None)
    near = far if torch.equal(unnumbered, far) else logits_at(0, positions[:, :2])
    reads_length, counts_from_zero = not torch.equal(near, far), torch.equal(near, unnumbered)
    lengths = trace.limits | limits.exact_lengths(model, trace, stock_layers(model), reads_length)

    size, num_axes = options.tokens_per_block, compat.position_axes(model, input_ids)
    layers = tuple(_layer(trace, index, options) for index in range(len(trace.layers)))
    spec = trace.layers[0][0] if layers else LayerSpec(1, 1, 64, 64, model.dtype, input_ids.device)
    kind = Recurrent(all(mixer.resumes for mixer in mixers))
    for state in (state for mixer in mixers for state in mixer.states):
        layers += (Layer(state.spec, _backend_on(state.device, layers, spec, options), kind),)
    uniform = len({(layer.backend.name == "cpu", layer.spec.device) for layer in layers}) == 1 and not is_sharded(model)
    is_resident = not is_spread and not any(parameter.is_meta for parameter in model.parameters())
    root, compiler = PackedForward(view, selects), None
    if uniform and is_resident and (fusions := select_fusions(options.backend, layers[0].backend, spec, size)):

        def copy_root() -> PackedForward:
            return PackedForward(new_view(lambda _: True), selects)

        tokens = ordinary_tokens(model, max(TOKENS)).to(input_ids.device)
        # Foreign code around the model's own call belongs to the root.
        foreign = {root if module is None else module for module in audit.foreign_modules}
        maker = ProgramMaker(walk(root), foreign, trace.calls, layers, fusions)
        compiler = Compiler(copy_root, tokens, num_axes, maker)
    return PackedModel(
        root,
        functools.partial(new_view, may_get_program),
        functools.partial(
            _paged_view, mixers=mixers, expansions=expansions, mixes_adapters=mixes_adapters, copies=lambda _: True
        ),
        tuple(trace.calls),
        layers,
        lengths,
        vocabulary_size(model),
        max_positions,
        num_axes,
        "position_ids" in compat.forward_parameters(model),
        counts_from_zero,
        selects,
        is_spread,
        has_dropout,
        any(mixer.counts_padding for mixer in mixers),
        type(output),
        compiler,
        AddressWatch(walk(model)),
        compat.configs_that_switch_experts(model, view),
        adapters.choices(model) if mixes_adapters else (),
    )


def _size_beside_stock(trace: AttentionTrace, cache: EmptyCache) -> float:
    """Compare the numbers that a token has in the pool with those that the model has given to its cache."""
    ours = sum(spec.num_kv_heads * (spec.key_dim + spec.value_dim) for spec, _ in trace.layers)
    stock = sum(states.numel() / states.shape[-2] for update in cache.updates for states in update[:2])
    return ours / stock if stock else 0.0


def _find_mixers(model: PreTrainedModel, options: Options, audit: Audit, tolerance: float) -> list[Mixer]:
    if not any(isinstance(layer, LinearAttentionLayer) for layer in stock_layers(model)):
        return []
    if options.kv_budget or options.backend == "virtual":
        option = "kv_budget" if options.kv_budget else "backend='virtual'"
        raise NotPageable(
            f"it has recurrent layers, which {option} does not cover", "Leave that out to use the kernels"
        )
    view = make_view(model, ATTENTION_NAME, copies=may_get_program)
    input_ids = ordinary_tokens(model, mixer_probe.LENGTH)[None].to(input_device(model))
    return audit.run(lambda: mixer_probe.find_mixers(view, input_ids, tolerance))


def _paged_view(
    model: PreTrainedModel,
    mixers: Sequence[Mixer],
    expansions: Sequence[Expansion],
    mixes_adapters: bool,
    copies: Callable[[nn.Module], bool],
) -> Any:
    """A view whose mixers, expansions and embeddings have stand-ins too. Each of those must be a copy."""
    plain = walk(make_view(model, None)) if mixers or expansions else []
    replaced = {model.get_input_embeddings(), *(plain[mixer.place] for mixer in mixers)}
    replaced |= {plain[place]._modules[name] for place, name in expansions}
    view = make_view(model, ATTENTION_NAME, copies=lambda module: module in replaced or copies(module))
    modules = walk(view) if mixers or expansions else []
    for mixer in mixers:
        modules[mixer.place].forward = MixerForward(mixer, modules[mixer.place].forward)
        vars(view)[HAS_MIXERS] = True
    for layer in filter(compat.is_made_dense, walk(view)):
        if copies(layer) and not any(
            is_foreign(vars(layer).get(name)) for name in ("forward", "_original_forward_func")
        ):
            vars(layer).pop("forward", None)  # which sets the weight's data to itself, and so cannot be recorded
    for place, name in expansions:
        fold(modules[place], name)
    for depth, module in enumerate(media_modules(view)):
        if module is not model.get_input_embeddings():
            module.forward = MediaForward(module.forward, depth)
    if mixes_adapters:
        adapters.mix_adapters(view, [modules[mixer.place] for mixer in mixers], compat.selects_logits(model))
    return view


def _backend_on(device: torch.device, layers: Sequence[Layer], spec: LayerSpec, options: Options) -> Backend:
    """States go with the attention on their device, or with one of this shape."""
    beside = next((layer.backend for layer in layers if layer.spec.device == device), None)
    return beside or select_backend(options.backend, replace(spec, device=device), options.tokens_per_block)


def _layer(trace: AttentionTrace, index: int, options: Options) -> Layer:
    spec, window = trace.layers[index]
    spec = replace(spec, is_int8=options.kv_dtype == "int8")
    scorings = [call.scoring for call in trace.calls if call.layer == index]
    softcap, sinks = any(s.softcap for s in scorings), any(s.sinks is not None for s in scorings)
    dropout = any(scoring.dropout for scoring in scorings)
    backend = select_backend(options.backend, spec, options.tokens_per_block, window, softcap, sinks, dropout)
    if dropout and not backend.drops_out:
        raise NotPageable(
            f"it is in train mode with attention dropout, which backend {backend.name!r} lacks", CALL_EVAL
        )
    return Layer(spec, backend, attention_kind(window))
