"""Makes torch's operators work on pretend CUDA tensors, by running their CPU kernels on the same memory."""

import ctypes
import functools
import warnings
from pathlib import Path

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from tests.pretend.machine import allocate, current_stream, device_index, downloads, enqueue, machine, sync, thread

HOST = torch.device("cpu")
HOST_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
CUDA_SLOT, PRIVATE_SLOT = 1, 20  # in c10's DeviceType
DLPACK_CUDA = 2

ONLY_METADATA = {
    "as_strided",
    "view",
    "_reshape_alias",
    "unfold",
    "view_as_real",
    "view_as_complex",
    "is_set_to",
    "set_",
}
READS_ON_HOST = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "unique_consecutive"}
READS_ON_HOST |= {"_unique", "_unique2", "unique_dim"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
PRODUCTS = {"mm", "addmm", "bmm", "baddbmm"}

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_empty = torch.empty
_kept = []  # registrations last as long as these objects do
random_draw = []  # called before each operator that draws from a device's default generator


def install():
    _register_device_guard()
    fallback, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    _kept.extend([fallback, aten])
    fallback.fallback(run, "CUDA")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is overridden
        for operator in _explicit_composites():
            aten.impl(operator, functools.partial(run, operator), "CUDA")


def _register_device_guard():
    """torch takes a guard written in Python for its private backend only, so it is moved to CUDA's slot."""

    class Guard(torch._C._acc.DeviceGuard):
        def type_(self):
            return torch._C._autograd.DeviceType.CUDA

    _kept.append(Guard())
    torch._C._acc.register_python_privateuseone_device_guard(_kept[-1])
    (library,) = Path(torch.__file__).parent.glob("lib/libc10.*")
    table = ctypes.c_void_p * (PRIVATE_SLOT + 1)
    guards = table.in_dll(ctypes.CDLL(str(library)), "_ZN3c104impl26device_guard_impl_registryE")
    guards[CUDA_SLOT], guards[PRIVATE_SLOT] = guards[PRIVATE_SLOT], None


def _explicit_composites():
    """These would win over the fallback, and many resize their output, which borrowed memory cannot do."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    explicit = "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"
    for full_name in torch._C._dispatch_get_all_op_names():
        namespace, _, name = full_name.partition("::")
        if namespace != "aten" or has_kernel(full_name, "CompositeImplicitAutograd"):
            continue
        if any(has_kernel(full_name, key) for key in explicit):
            name, _, overload = name.partition(".")
            operator = getattr(getattr(torch.ops.aten, name), overload or "default")
            makes_view = operator.is_view or torch.Tag.inplace_view in operator.tags
            if not makes_view and not name.startswith(("_unsafe_view", "unsafe_", "sym_", "is_", "set_")):
                yield operator


def label(tensor, device):
    """A CUDA tensor that takes over this host tensor's memory. DLPack lets us name its device."""
    count = tensor.untyped_storage().nbytes() // tensor.element_size()
    flat = tensor.as_strided((count,), (1,), 0) if count else tensor.new_empty(1)
    capsule = torch._C._to_dlpack(flat.detach())
    described = _capsule_pointer(capsule, b"dltensor")
    (ctypes.c_int32 * 2).from_address(described + ctypes.sizeof(ctypes.c_void_p))[:] = DLPACK_CUDA, device
    labelled = torch._C._from_dlpack(capsule)
    offset = tensor.storage_offset() if count else 0
    torch.ops.aten.as_strided_.default.redispatch(HOST_KEYS, labelled, tensor.shape, tensor.stride(), offset)
    allocate(labelled.untyped_storage(), device)
    if thread.capture is not None:
        thread.capture.owned[labelled.untyped_storage().data_ptr()] = labelled
    return labelled


def host_memory(address, size, dtype, offset, shape, strides):
    storage = torch._C._construct_storage_from_data_pointer(address, HOST, size)
    return _empty(0, dtype=dtype, device=HOST).set_(storage, offset, shape, strides)


def on_host(tensor):
    """The same memory as a host tensor, which does not keep it alive."""
    if not tensor.is_cuda:
        return tensor
    storage = tensor.untyped_storage()
    place = tensor.storage_offset(), tensor.shape, tensor.stride()
    return host_memory(storage.data_ptr(), storage.nbytes(), tensor.dtype, *place)


def map_tensors(function, value):
    """torch's own trees would take half the time of a test."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)([map_tensors(function, item) for item in value])
    return {key: map_tensors(function, item) for key, item in value.items()} if type(value) is dict else value


def tensors_in(value):
    found = []
    map_tensors(found.append, value)
    return found


def addresses(tensors):
    return {tensor.untyped_storage().data_ptr() for tensor in tensors if tensor.is_cuda}


def run(operator, *args, **kwargs):
    if torch._C._len_torch_dispatch_stack():  # `torch.tensor` passes dispatch modes by, and so must its kernels
        with _disable_current_modes():
            return run(operator, *args, **kwargs)
    name = operator._opname
    if name in ONLY_METADATA:
        return operator.redispatch(HOST_KEYS, *args, **kwargs)
    if name == "resize_":
        raise NotImplementedError("a pretend CUDA tensor cannot be resized")
    machine.counts["operators"] += 1
    if machine.before_operator is not None:
        machine.before_operator(name)
    if name == "_to_copy":
        layout = {key: kwargs[key] for key in ("dtype", "device", "memory_format") if kwargs.get(key) is not None}
        return _copy(torch.empty_like(args[0], **layout), args[0], kwargs.get("non_blocking", False))
    if name == "copy_":
        return _copy(*args, **kwargs)
    if _is_random(operator) and kwargs.get("generator") is None:
        for callback in random_draw:
            callback()
    return _compute(operator, args, kwargs)


def _copy(target, source, non_blocking=False):
    copy = functools.partial(on_host(target).detach().copy_, on_host(source).detach())
    if not target.numel():
        return target
    device = (target if target.is_cuda else source).device.index
    crosses = source.is_cuda != target.is_cuda
    if crosses and not non_blocking:
        sync("a blocking upload" if target.is_cuda else "a download", current_stream(device).clock)
    if thread.capture is not None:
        thread.capture.add(copy, [source], [target])
        copy()  # the operators after it run too, to find their shapes
        return target
    other = current_stream(source.device) if source.is_cuda and source.device.index != device else None
    if other is not None:  # torch orders a copy between two devices with the current streams of both
        current_stream(device).wait_stream(other)
    stream = enqueue(device, addresses([source]), addresses([target]), "a copy")
    if other is not None:
        other.wait_stream(stream)
    if crosses and non_blocking and not target.is_cuda:
        result = target.data
        downloads.append((stream, stream.clock[stream], functools.partial(_fill, result, on_host(source).clone())))
        result.fill_(torch.nan if target.is_floating_point() else 77)
    else:
        copy()
    return target


def _fill(target, source):
    with torch.inference_mode():
        target.copy_(source)


def _compute(operator, args, kwargs):
    name = operator._opname
    inputs = tensors_in((args, kwargs))
    device = kwargs.get("device") or next(tensor.device for tensor in inputs if tensor.is_cuda)
    if not name.endswith("_like") and not name.startswith("new_"):
        _check_devices(operator, args, inputs)
    if cause := _why_it_syncs(name, args, kwargs):
        sync(cause, current_stream(device).clock)

    aliases = {id(tensor): on_host(tensor) for tensor in inputs}
    host_args, host_kwargs = map_tensors(lambda tensor: aliases[id(tensor)], (args, kwargs))
    host_kwargs.pop("pin_memory", None)
    if "device" in kwargs:
        host_kwargs["device"] = HOST
    compute = functools.partial(_host_form(operator), *host_args, **host_kwargs)
    given = {id(aliases[id(tensor)]): tensor for tensor in inputs}
    written = tensors_in([args[i] if i < len(args) else kwargs.get(key) for i, key in _written_arguments(operator)])
    fresh = []

    def to_result(tensor):
        if id(tensor) in given:
            return given[id(tensor)]
        if device.type != "cuda":
            return tensor
        if tensor.dtype == torch.float64 and not machine.has_float64:
            raise TypeError("Cannot convert a Tensor to float64 dtype, as this pretend device does not support it")
        if tensor.untyped_storage().data_ptr() in addresses(inputs):
            tensor = tensor.clone()
        fresh.append(label(tensor, device_index(device)))
        return fresh[-1]

    result = map_tensors(to_result, compute())
    if device.type != "cuda" or name.startswith(("empty", "new_empty")):
        return result
    if thread.capture is None:
        enqueue(device, addresses(inputs), addresses(written + fresh), name)
        return result
    outputs, known = list(map(on_host, fresh)), set(given)

    def replay():
        again = [tensor for tensor in tensors_in(compute()) if id(tensor) not in known]
        for output, value in zip(outputs, again, strict=True):
            output.copy_(value)

    thread.capture.add(replay, inputs, written)
    return result


@functools.cache
def _written_arguments(operator):
    arguments = enumerate(operator._schema.arguments)
    return [(index, each.name) for index, each in arguments if each.alias_info is not None and each.alias_info.is_write]


@functools.cache
def _is_random(operator):
    return torch.Tag.nondeterministic_seeded in operator.tags


def _check_devices(operator, args, inputs):
    indices = [index for index in args[1] if index is not None] if operator._opname in INDEXING else []
    exempt = {id(index) for index in indices if not index.is_cuda}
    if operator._opname == "cat":
        exempt = {id(tensor) for tensor in inputs if tensor.shape == (0,)}
    devices = {tensor.device for tensor in inputs if (tensor.is_cuda or tensor.ndim) and id(tensor) not in exempt}
    if len(devices) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} found {devices}")


def _why_it_syncs(name, args, kwargs):
    if name in READS_ON_HOST or (name == "repeat_interleave" and kwargs.get("output_size") is None):
        return name
    if name == "_grouped_mm" and not (machine.capability[0] in (9, 10) and args[0].dtype == torch.bfloat16):
        return "the fallback of grouped_mm"
    if name in INDEXING:
        indices = [index for index in args[1] if index is not None]
        is_masked_fill = name != "index" and len(indices) == 1 and args[2].numel() == 1 and not args[2].is_cuda
        if any(index.dtype == torch.bool for index in indices) and not is_masked_fill:
            return "a boolean index"
        if any(not index.is_cuda for index in indices):
            return "indices on the host"
    return None


def _host_form(operator):
    if operator._opname == "histc":  # which takes integers on a GPU only
        return lambda x, *args, **kwargs: operator(x.float(), *args, **kwargs).to(x.dtype)
    if operator._opname in ("_softmax", "_log_softmax"):  # which widen float16 on a GPU only
        return lambda x, dim, half_to_float: operator(x.float() if half_to_float else x, dim, False)
    if operator._opname in PRODUCTS and torch.backends.cuda.matmul.fp32_precision == "tf32":
        return lambda *args, **kwargs: operator(*args[:-2], *map(_as_tf32, args[-2:]), **kwargs)
    return operator


def _as_tf32(tensor):
    if tensor.dtype != torch.float32:
        return tensor
    return ((tensor.view(torch.int32) + (1 << 12)) & -(1 << 13)).view(torch.float32)
