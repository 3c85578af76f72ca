"""Triton's kernels on the pretend devices: in its interpreter, or, far faster, as their PyTorch forms."""

import functools
from dataclasses import replace

import torch
from triton.runtime.interpreter import GridExecutor

from hf_paged.kernels.fused import Combine, Convolution, DeltaRule, Norm, Step, Weight
from hf_paged.kernels.interface import Backend, Batch, LayerKV, Scoring
from hf_paged.kernels.plain import plain_recurrence
from hf_paged.kernels.reference import ReferenceBackend
from hf_paged.kernels.segments import Fusions
from hf_paged.kernels.triton.backend import TritonBackend
from hf_paged.kernels.triton.fusions import TritonFusions
from hf_paged.kernels.triton.passes import Plan
from tests.pretend.machine import allocations, enqueue, machine, thread
from tests.pretend.operators import addresses, host_memory, map_tensors, on_host, tensors_in


def install():
    interpret = GridExecutor.__call__

    def launch(executor, *args, **kwargs):
        tensors = tensors_in((args, kwargs))
        args, kwargs = map_tensors(on_host, (args, kwargs))
        _launch(lambda: interpret(executor, *args, **kwargs), tensors, [])

    GridExecutor.__call__ = launch
    _stand_in(TritonBackend, "write", _write)
    _stand_in(Plan, "attend", _attend)
    _stand_in(TritonBackend, "copy_blocks", Backend.copy_blocks)
    _stand_in(TritonBackend, "move_states", _move_states)
    _stand_in(TritonFusions, "compile", Fusions.compile)
    TritonFusions.form = _form


def _form(fusions, operation, device):
    if isinstance(operation, Convolution | DeltaRule):
        return functools.partial(_recurrence, operation)
    if isinstance(operation, Norm | Combine) or getattr(operation, "choices", None):
        return functools.partial(_fused, operation, Fusions.form(fusions, operation, torch.device("cpu")))
    return Fusions.form(fusions, operation, device)


def _stand_in(owner, name, form):
    real = getattr(owner, name)
    setattr(owner, name, lambda *args: (real if machine.interprets else form)(*args))


def _launch(kernel, reads, writes):
    devices = {tensor.device for tensor in (*reads, *writes)}
    if len(devices) > 1:
        raise ValueError(f"Pointer argument cannot be accessed from Triton: its tensors are on {devices}")
    (device,) = devices
    machine.counts["kernels"] += 1
    if thread.capture is not None:
        thread.capture.add(kernel, reads, writes)
        return
    if device.type == "cuda":
        enqueue(device, addresses(reads), addresses(writes), "a kernel")
    kernel()


def _write(backend, kv, key, value, batch):
    pool, host_batch, new = _find(kv), _on_host(batch), (on_host(key), on_host(value))

    def kernel():
        ReferenceBackend().write(pool(True), *new, host_batch())

    _launch(kernel, [key, value, batch.slots, *_pointers(kv)], [])


def _attend(plan, query, kv, batch, sinks):
    output = query.new_empty(*query.shape[:2], kv.values.shape[-1])
    pool, host_batch, result, queries = _find(kv), _on_host(batch), on_host(output), on_host(query)
    form, sinks = plan.form, [] if sinks is None else [sinks]
    scoring = Scoring(form.scale, form.window, form.softcap, on_host(*sinks) if sinks else None, form.dropout or 0.0)

    def kernel():
        result.copy_(ReferenceBackend().attend(queries, pool(False), host_batch(), scoring))

    _launch(kernel, [query, batch.block_tables, *sinks, *_pointers(kv)], [output])
    return output


def _move_states(backend, kv, slots, states, writes):
    pool, blocks, rows = _find(kv), on_host(slots), on_host(states)

    def kernel():
        stored, is_real = pool(writes).states, blocks >= 0
        if writes:
            stored[blocks[is_real]] = rows[is_real]
        else:
            rows.zero_()[is_real] = stored[blocks[is_real]]

    _launch(kernel, [slots, *_pointers(kv), *[states] * writes], [] if writes else [states])


def _fused(operation, plain, tensors, count, step):
    output = tensors[0].new_empty(count, operation.output.width, dtype=operation.output.dtype)
    on_cpu, weights = _with_weights_on_host(operation)
    if weights:
        plain = functools.partial(plain.func, on_cpu)
    result, sources = on_host(output), list(map(on_host, tensors))
    _launch(lambda: result.copy_(plain(sources, count, step)), [*tensors, *weights], [output])
    return output


def _recurrence(operation, tensors, count, step):
    output = tensors[0].new_empty(count, operation.output.width, dtype=operation.output.dtype)
    (kv, batch), (on_cpu, weights) = step.layer(operation.layer), _with_weights_on_host(operation)
    pool, host_batch, result, sources = _find(kv), _on_host(batch), on_host(output), list(map(on_host, tensors))

    def kernel():
        rows = host_batch()
        real = replace(rows, slots=rows.slots[rows.slots >= 0])  # padding comes last
        result.zero_()
        if len(real.slots):
            found = plain_recurrence(on_cpu, sources, count, Step(lambda _: (pool(True), real), {}))
            result[: len(found)] = found

    _launch(kernel, [*tensors, *weights, batch.slots, *_pointers(kv)], [output])
    return output


def _with_weights_on_host(operation):
    weights = {name: field.read() for name, field in operation._asdict().items() if isinstance(field, Weight)}
    on_cpu = {name: Weight.at({name: on_host(weight)}, name) for name, weight in weights.items()}
    return operation._replace(**on_cpu), list(weights.values())


def _pointers(kv):
    return list(kv) if kv.addresses is None else [kv.addresses]


def _on_host(batch):
    """A function that gives the batch with no plans, since a replay finds new numbers in the same tensors."""
    tensors = batch.query_starts, batch.context_lens, batch.block_tables, batch.slots
    sizes = batch.block_size, batch.max_query_len, batch.max_context_len
    return functools.partial(Batch, *map(on_host, tensors), *sizes)


def _find(kv):
    """A function that gives the pool as the kernels find it: where its addresses point when they run."""
    if kv.addresses is None:
        fixed = LayerKV(*map(on_host, kv))
        return lambda writes: fixed
    table, layouts = on_host(kv.addresses), [(pool.dtype, pool.shape[1:], pool.stride()) for pool in kv]
    device = kv.addresses.device

    def find(writes):
        pools = []
        for address, (dtype, shape, strides) in zip(table.tolist(), layouts, strict=True):
            base = next((start for start, each in allocations.copy().items() if 0 <= address - start < each.size), None)
            if base is None:
                raise AssertionError("a kernel uses a pool that has been freed")
            enqueue(device, {base}, {base} if writes else set(), "a kernel")
            size, offset = allocations[base].size, (address - base) // dtype.itemsize
            pools.append(
                host_memory(base, size, dtype, offset, (size // dtype.itemsize // strides[0], *shape), strides)
            )
        return LayerKV(*pools)

    return find
