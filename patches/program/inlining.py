"""Inlines a mixer into the recording: its own forward runs with no cache, and each recurrence in it becomes one node.

That is done if its states all belong to short convolutions and gated delta rules, and the rest goes token by token.
"""

import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hf_paged.kernels import recurrent
from hf_paged.kernels.fused import MismatchError
from hf_paged.kernels.segments import Fusions
from hf_paged.patches.model.attention_trace import PASSED_THROUGH
from hf_paged.patches.model.mixers import Arguments, Mixer, picked, tensors_in

CONVOLUTION = "convolution"  # the target of a node whose arguments are the engine's layer, the input, weight and bias
DELTA_RULE = "delta rule"  # and of one with the layer, query, key, value, the logarithm of the decay, and beta
DELTA_FUNCTION = "torch_chunk_gated_delta_rule"  # as the files of Transformers' models name it
AsNode = Callable[[str, tuple[Any, ...], Callable[[], Tensor]], Tensor]


def run_inlined(module: nn.Module, mixer: Mixer, arguments: Arguments, as_node: AsNode) -> Any:
    """The nodes' own results are stand-ins, in which each token's inputs reach that token's output alone."""
    function, inliner = inspect.unwrap(type(module).forward), _Inliner(module, mixer, as_node)
    namespace = function.__globals__ | {DELTA_FUNCTION: inliner.delta_rule}
    forward = FunctionType(function.__code__, namespace, None, function.__defaults__, function.__closure__)
    forward.__kwdefaults__ = function.__kwdefaults__
    args, kwargs = mixer.with_cache(arguments, None)
    with inliner:
        output = forward(module, *args, **kwargs)
    if inliner.unused:
        raise MismatchError("it has a state that no kernel updates")
    return output


def can_inline(module: nn.Module, mixer: Mixer, arguments: Arguments, fusions: Fusions) -> bool:
    """Try it on a call's arguments, whose first token becomes NaN."""
    specs = [(state.spec, state.is_convolution) for state in mixer.states]
    if not all(spec.dtype == torch.float32 and fusions.updates_state(spec.shape, kind) for spec, kind in specs):
        return False
    if not all(weight.dtype in fusions.dtypes for weight in module.parameters() if weight.ndim == 3):
        return False

    def poisoned(x: Tensor) -> Tensor:
        return torch.cat([x[:, :1] * torch.nan, x[:, 1:]], 1) if x.is_floating_point() else x

    try:
        arguments = picked(arguments, tensors_in(arguments)[0].shape[1], poisoned)
        output = run_inlined(module, mixer, arguments, lambda target, args, stand_in: stand_in())
        own = inspect.unwrap(type(module).forward).__globals__.get(DELTA_FUNCTION)
        is_ours = all(kind for _, kind in specs) or _is_our_delta_rule(own)
        return is_ours and not any(tensor[:, 1:].isnan().any() for tensor in tensors_in(output))
    except (MismatchError, RuntimeError, TypeError, ValueError, AttributeError, AssertionError):
        return False  # as when it reads the final state, or `fla` refuses the trial's tensors


def _is_our_delta_rule(function: Any) -> bool:
    generator = torch.Generator().manual_seed(0)
    *states, gates = torch.randn(4, 1, 5, 2, 4, generator=generator, dtype=torch.float32, device="cpu")
    log_decay, beta = -gates[..., 0].abs(), gates[..., 1].sigmoid()
    with torch.autocast("cpu", enabled=False):
        theirs, _ = function(*states, g=log_decay, beta=beta, use_qk_l2norm_in_kernel=True)
    ours = recurrent.delta_rule(gates.new_zeros(2, 4, 4), *(x[0].flatten(1) for x in (*states, log_decay, beta)))
    return torch.allclose(ours, theirs[0].flatten(1), atol=1e-4)


class _Inliner(TorchFunctionMode):
    def __init__(self, module: nn.Module, mixer: Mixer, as_node: AsNode) -> None:
        super().__init__()
        self.module, self.as_node = module, as_node
        self.unused = dict(enumerate(mixer.states, mixer.first_layer))

    def __torch_function__(self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None) -> Any:
        return (self._convolve if func is torch.conv1d else func)(*args, **(kwargs or {}))

    def _convolve(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor:
        """It returns the causal part of the result alone, which the caller goes on to cut out."""
        width, taps = input.shape[1], weight.shape[2]
        settings = [each[0] if isinstance(each, tuple | list) else each for each in (stride, padding, dilation, groups)]
        if (
            settings != [1, taps - 1, 1, width]
            or len(weight) != width
            or (bias is not None and bias.dtype != weight.dtype)
        ):
            raise MismatchError("its convolution is not a causal one of each channel")
        parameters = self._parameter(weight), None if bias is None else self._parameter(bias)
        return self.as_node(CONVOLUTION, (self._take(True, (width, taps)), input, *parameters), input.clone)

    def delta_rule(self, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **options: Any) -> Any:
        given = {name for name, option in options.items() if option is not None and option is not False}
        if given - PASSED_THROUGH - {"output_hidden_states"} != {"use_qk_l2norm_in_kernel"}:
            raise MismatchError("its delta rule has other options")
        layer = self._take(False, (value.shape[2], key.shape[3], value.shape[3]))

        def stand_in() -> Tensor:
            others = torch.cat([x.flatten(2) for x in (query, key, g, beta)], 2).sum(2)
            return (value + 0 * others[..., None, None]).to(query.dtype).contiguous()

        return self.as_node(DELTA_RULE, (layer, query, key, value, g, beta), stand_in), None

    def _take(self, is_convolution: bool, shape: tuple[int, ...]) -> int:
        layer = next((layer for layer, state in self.unused.items() if state.is_convolution == is_convolution), None)
        if layer is None or self.unused.pop(layer).shape != shape:
            raise MismatchError("its recurrences do not match its states")
        return layer

    def _parameter(self, view: Tensor) -> Tensor:
        with torch._C.DisableTorchFunction():
            for parameter in self.module.parameters():
                is_whole = (parameter.data_ptr(), parameter.numel()) == (view.data_ptr(), view.numel())
                if (
                    is_whole
                    and parameter.shape[-1] == view.shape[-1]
                    and parameter.is_contiguous()
                    and view.is_contiguous()
                ):
                    return parameter
        raise MismatchError("the weight of its convolution is computed")
