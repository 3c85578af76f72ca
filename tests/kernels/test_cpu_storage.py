"""Whatever happens to a tensor, the CPU kernels read memory that is there, or raise."""

import dataclasses
import gc
import itertools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import pytest
import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

import hf_paged
from hf_paged.kernels.conformance import make_problem
from hf_paged.kernels.cpu import launch
from hf_paged.kernels.cpu.toolchain import library
from hf_paged.kernels.fused import MismatchError
from hf_paged.kernels.interface import LayerKV, Scoring
from tests.kernels.children import in_child
from tests.kernels.cpu_support import multiply, native, spec_for
from tests.kernels.operations import Maker, step_on
from tests.support.models import assert_route, tiny

SPEC = spec_for(2, 1, 8, torch.float32)
STRETCHES = {
    "linear": lambda make: make.linear(make.rows(16), 8, bias=True),
    "transposed": lambda make: make.linear(make.rows(16), 8, bias=True, transposed=True),
    "experts": lambda make: make.experts(make.rows(16), make.given(torch.ones(3, 2, dtype=int)), 3, 16, 8, bias=True),
    "norm": lambda make: make.norm(make.rows(16), is_centered=True),
    "gated_mlp": lambda make: make.gated_mlp(make.rows(16), 32, bias=True),
    "blocks": lambda make: make.blocks(16, 32, SPEC, extras=True),
}
ENTRY_POINTS = ["write", "attend", *STRETCHES]


@pytest.fixture(scope="module", autouse=True)
def kernels() -> None:
    library.load(library.host(), torch.float32)  # once, for all the children


class Call:
    """One entry point, and arguments in which each tensor has a storage of its own."""

    def __init__(self, name: str) -> None:
        make, self.fusions = Maker(torch.float32, 3), native()
        backend = self.fusions.backend
        problem = make_problem(backend, SPEC, 16, [(3, 20)])
        backend.write(problem.kv, problem.key, problem.value, problem.batch)
        self.kvs = kvs = [LayerKV(*(pool.nan_to_num() for pool in problem.kv)) for _ in range(2)]
        self.batch, self.step = problem.batch, step_on(kvs, problem.batch)
        if name == "write":
            self.function, *self.arguments = backend.write, kvs[0], problem.key, problem.value, self.batch
        elif name == "attend":
            scoring = Scoring(0.3, sinks=make.normal(2))
            self.function, *self.arguments = backend.attend, problem.query, kvs[0], self.batch, scoring
        else:
            run = make.compile(self.fusions, STRETCHES[name](make))
            self.function = lambda *_: run(self.step)[0]
            self.arguments = [list(make.inputs.values()), make.weights, kvs if name == "blocks" else []]
        self.tensors = list(floats_in(self.arguments))
        for tensor in self.tensors:
            tensor.data = tensor.clone()

    def __call__(self) -> Tensor:
        result = self.function(*self.arguments)
        return self.arguments[0].keys.clone() if result is None else result


def floats_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor) and value.is_floating_point():
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from floats_in(item)
    elif dataclasses.is_dataclass(value):
        yield from floats_in(list(vars(value).values()))


def watch(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def at_line(number: int, action: Callable[[], None], call: Callable[[], Any]) -> tuple[bool, Any]:
    """Call, with `action` run before the given line of those that the CPU backend executes. Say whether it was."""
    lines, reached = itertools.count(), []

    def trace(frame: Any, event: str, argument: Any) -> Any:
        if not frame.f_globals["__name__"].startswith("hf_paged.kernels.cpu"):
            return None
        if event == "line" and next(lines) == number:
            reached.append(number)
            action()
        return trace

    sys.settrace(trace)
    try:
        result = call()
    except KeyboardInterrupt:
        result = None
    finally:
        sys.settrace(None)
    return bool(reached), result


REPLACEMENTS = {
    "data": lambda tensor: setattr(tensor, "data", tensor.clone()),
    "set_": lambda tensor: tensor.set_(tensor.clone()),
    "dtype": lambda tensor: setattr(tensor, "data", tensor.half()),
    "pruned": lambda tensor: setattr(tensor, "data", tensor[:1].clone()),
}


@pytest.mark.parametrize("name", ENTRY_POINTS)
@in_child
def test_storage_that_is_replaced_during_a_launch_lives_to_its_end(name: str) -> None:
    run = launch.Workspace.run
    for replace, warm in itertools.product(REPLACEMENTS.values(), (False, True)):
        launch.Workspace.run = run
        expected, call, launches = Call(name)(), Call(name), []
        if warm:
            call()
        # Sinks are copied before the launch.
        storages = [watch(tensor) for tensor in call.tensors if tensor.shape != (SPEC.num_heads,)]

        def replace_and_run(*arguments: Any, call=call, replace=replace, storages=storages, launches=launches) -> None:
            for tensor in () if launches else call.tensors:
                replace(tensor)
            launches.append(arguments)
            run(*arguments)
            assert not any(storage.expired() for storage in storages)

        launch.Workspace.run = replace_and_run
        actual = call()
        assert launches
        assert name == "write" or torch.equal(actual, expected)


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["attend", "linear", "transposed", "norm", "gated_mlp"])
@in_child
def test_tensors_pruned_between_any_two_lines_give_the_old_result_or_an_error(name: str) -> None:
    expected, unchanged = Call(name)(), 0
    for line in itertools.count():
        call = Call(name)

        def prune(call: Call = call) -> None:
            for tensor in call.tensors:
                tensor.data = torch.full((1,) * tensor.dim(), torch.nan)

        try:
            reached, actual = at_line(line, prune, call)
        except (RuntimeError, ValueError, MismatchError):
            continue
        if not reached:
            break
        assert actual.isnan().all() or torch.equal(actual, expected)
        unchanged += torch.equal(actual, expected)
    assert unchanged > line / 2


@pytest.mark.sweep
@pytest.mark.parametrize("name", ENTRY_POINTS)
@in_child
def test_a_storage_that_was_freed_or_cut_raises_and_works_once_refilled(name: str) -> None:
    for warm, index in itertools.product((False, True), range(len(Call(name).tensors))):
        expected, call = Call(name)(), Call(name)
        if warm:
            call()
        tensor = call.tensors[index]
        saved, storage = tensor.clone(), tensor.untyped_storage()
        for size in (0, saved.nbytes - 4):
            storage.resize_(size)
            with pytest.raises(RuntimeError, match="freed or cut"):
                call()
        storage.resize_(saved.nbytes)
        tensor.copy_(saved)
        assert torch.equal(call(), expected)


@pytest.mark.parametrize("move", ["share_memory_", "resize_"])
@in_child
def test_a_storage_that_moved_in_place_is_followed(move: str) -> None:
    call, unmoved = Call("blocks"), Call("blocks")
    call()
    unmoved()
    for tensor, twin in zip(call.tensors, unmoved.tensors, strict=True):
        before = tensor.data_ptr()
        if move == "resize_":
            tensor.untyped_storage().resize_(2 * tensor.nbytes)
        else:
            tensor.share_memory_()
        assert tensor.data_ptr() != before
        tensor.mul_(0.9)
        twin.mul_(0.9)
        assert torch.equal(call(), unmoved())


def test_replaced_weights_and_pools_are_freed_with_the_scratch() -> None:
    call = Call("blocks")
    call()
    storages = [watch(tensor) for tensor in call.tensors]
    for tensor in call.tensors:
        REPLACEMENTS["data"](tensor)
    assert not all(storage.expired() for storage in storages)
    call.step.scratch.clear()
    call.kvs.clear()
    assert all(storage.expired() for storage in storages)


@in_child
def test_a_launch_keeps_its_own_plan() -> None:
    call, run = Call("blocks"), launch.Workspace.run
    expected, batch = call(), call.batch

    def spoil_and_run(*arguments: Any) -> None:
        batch.slots.fill_(2**30)
        batch.block_tables.fill_(2**30)
        batch.plans.clear()  # as when another thread stores its own
        gc.collect()
        litter = [torch.full((n,), 2**30, dtype=torch.int32).numpy().copy() for n in range(1, 20) for _ in range(20)]
        run(*arguments)
        del litter

    launch.Workspace.run = spoil_and_run
    assert torch.equal(call(), expected)
    assert not batch.plans


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["write", "attend", "linear", "norm", "gated_mlp", "blocks"])
@in_child
def test_a_call_works_after_an_interrupt_at_any_line(name: str) -> None:
    def interrupt() -> None:
        raise KeyboardInterrupt

    call = Call(name)
    expected = call()
    for line in itertools.count():
        call.step.scratch.clear()
        call.kvs[:] = [LayerKV(*kv) for kv in call.kvs]  # which are described anew
        call.batch.plans.clear()
        reached, _ = at_line(line, interrupt, call)
        assert torch.equal(call(), expected)
        if not reached:
            break
    assert line > 20


@pytest.mark.parametrize("name", ["write", "attend", "blocks"])
@in_child
def test_a_pool_whose_blocks_are_not_contiguous_is_refused(name: str) -> None:
    call = Call(name)
    for tensor in call.tensors:
        if tensor.dim() == 4:
            tensor.data = torch.zeros(1).expand(tensor.shape)
    with pytest.raises(ValueError, match="must be contiguous"):
        call()


@in_child
def test_tensors_without_plain_memory_are_a_mismatch() -> None:
    class Wrapper(Tensor):
        @classmethod
        def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Tensor:
            if function is torch.ops.aten.detach.default:
                return Tensor._make_wrapper_subclass(cls, args[0].shape, args[0].stride(), 4)
            return function(*(weight if isinstance(arg, cls) else arg for arg in args), **(kwargs or {}))

    x, weight = torch.ones(3, 16), torch.eye(16)
    for layer in (weight.to_sparse(), Tensor._make_wrapper_subclass(Wrapper, weight.shape, (16, 1), 4)):
        with pytest.raises(MismatchError):
            multiply(x, layer)
        with pytest.raises(MismatchError):
            multiply(layer, weight)


@in_child
def test_generating_while_another_thread_clones_the_weights() -> None:
    model = tiny(hidden_size=256, intermediate_size=1024)
    hf_paged.enable(model)
    arguments = {"input_ids": torch.arange(3, 12)[None], "max_new_tokens": 20, "min_new_tokens": 20, "do_sample": False}
    expected, done = model.generate(**arguments), threading.Event()

    def clone() -> None:
        while not done.is_set():
            for parameter in model.model.layers.parameters():  # torch's own kernel reads the embedding, unprotected
                old = parameter.data
                parameter.data = old.clone()
                del old
                torch.full_like(parameter, torch.nan)  # likely to reuse what was just freed

    thread = threading.Thread(target=clone, daemon=True)
    thread.start()
    for _ in range(10):
        assert torch.equal(model.generate(**arguments), expected)
        assert_route(model, "continuous")
    assert thread.is_alive()
    done.set()
    thread.join()
