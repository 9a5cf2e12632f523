"""A simulated CUDA device, so that the code's `cuda` branches run on a CPU.

SIMULATED_GPUS="2 A10G" describes the machine. Every tensor really stays on the CPU. Those sent to a GPU have their
storage marked, and then follow CUDA's rules: they cannot meet tensors of another device or reach NumPy, and to read
them makes the host wait. A wait inside an update is a fault, and so is any network call.

A fault ends the process, because the code under test may catch an exception and fall back to something else.
None of this says anything about CUDA's kernels, NCCL, real memory or speed.
"""

import functools
import os
import socket
import sys
import threading
import traceback
import weakref
from contextlib import contextmanager
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint
from torch.utils._pytree import tree_leaves

FAULT_STATUS = 70
CAPABILITIES = {"T4": (7, 5), "A10G": (8, 6)}
CPU = torch.device("cpu")

# The host has to wait for these, to learn a value or the shape of the result.
READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "__contains__", "__format__", "__repr__"}
READS |= {"equal", "allclose", "nonzero", "argwhere", "masked_select", "unique", "bincount", "linalg_eigh"}
ANY_DEVICES = {"_has_compatible_shallow_copy_type", "_parse_to", "data.__set__"}
# CUDA's autocast runs these in fp32, and the CPU's does not.
AUTOCAST_TO_FP32 = {"layer_norm", "softmax", "log_softmax", "sum", "logsumexp"}

state = SimpleNamespace(current=0, waits_forbidden=False, in_backward=False, bytes=0, peak_bytes=0)


def described_gpus():
    count, name = os.environ["SIMULATED_GPUS"].split()
    return int(count), name


def fail(cause):
    os.write(2, f"{''.join(traceback.format_stack())}Simulated GPU: {cause}\n".encode())
    os._exit(FAULT_STATUS)


def wait(cause):
    if state.waits_forbidden:
        fail(f"{cause} waits for the device inside an update")


def device_of(tensor):
    with torch._C.DisableTorchFunction():
        return getattr(tensor.untyped_storage(), "gpu", None) or tensor.device


def place(result, device):
    """Marks the storage, which a tensor shares with its views."""
    for tensor in tensors_in(result) if device.type == "cuda" else ():
        with torch._C.DisableTorchFunction():
            storage = tensor.untyped_storage()
        if not hasattr(storage, "gpu"):
            storage.gpu = device
            allocate(storage.nbytes())
            weakref.finalize(storage, allocate, -storage.nbytes()).atexit = False
    return result


def allocate(size):
    state.bytes += size
    state.peak_bytes = max(state.peak_bytes, state.bytes)


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def resolved(device):
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type != "cuda":
        return device
    if (device.index or 0) >= described_gpus()[0]:
        raise RuntimeError("CUDA error: invalid device ordinal")
    return torch.device("cuda", state.current if device.index is None else device.index)


def note_copy(source, target, non_blocking):
    """Only a non-blocking copy from pinned memory joins the device's queue without a wait."""
    is_queued = non_blocking and hasattr(source.untyped_storage(), "pinned")
    if device_of(source).type != target.type and not is_queued:
        wait(f"a copy from {device_of(source)} to {target}")


def move(tensor, *args, copy=False, **kwargs):
    device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
    if args and isinstance(args[0], Tensor):
        device = device_of(args[0])
    target = device_of(tensor) if device is None else resolved(device)
    note_copy(tensor, target, non_blocking)
    real = CPU if target.type == "cuda" else target
    return place(tensor.to(real, dtype or tensor.dtype, copy=copy or target != device_of(tensor)), target)


def pin(tensor):
    pinned = tensor.clone()
    pinned.untyped_storage().pinned = True
    return pinned


def copy_into(target, source, non_blocking=False):
    note_copy(source, device_of(target), non_blocking)
    return target.copy_(source)


OWN_VERSIONS = {
    "device.__get__": device_of,
    "is_cuda.__get__": lambda tensor: device_of(tensor).type == "cuda",
    "is_cpu.__get__": lambda tensor: device_of(tensor).type == "cpu",
    "get_device": lambda tensor: -1 if device_of(tensor).index is None else device_of(tensor).index,
    "to": move,
    "type_as": move,
    "cpu": lambda tensor: move(tensor, "cpu"),
    "cuda": lambda tensor, device="cuda": move(tensor, resolved(device)),
    "pin_memory": pin,
    "copy_": copy_into,
}


def common_device(name, args, kwargs):
    """The device that an operation runs on, if CUDA would accept its operands."""
    operands = tensors_in((args, kwargs))
    if name in ("__getitem__", "__setitem__") and device_of(args[0]).type == "cuda":
        index = args[1] if isinstance(args[1], tuple) else (args[1],)
        on_host = [each for each in tensors_in(index) if device_of(each) == CPU]
        if on_host or any(isinstance(each, list) for each in index):
            wait("an index that is on the host")
        if name == "__getitem__" and any(each.dtype == torch.bool for each in tensors_in(index)):
            wait("a boolean index")
        operands = [each for each in operands if not any(each is other for other in on_host)]
    # A CPU scalar may join in, though it cannot be written to, and a fused optimizer takes none.
    in_place = name.endswith("_") and not name.endswith("__")
    counted = (each for at, each in enumerate(operands) if each.ndim or "_fused_" in name or (in_place and not at))
    devices = {device_of(each) for each in counted} | ({device_of(each) for each in operands} - {CPU})
    gpus = {device for device in devices if device.type == "cuda"}
    # Autograd makes its gradients in C++, where they get no mark.
    if gpus and len(gpus if state.in_backward else devices) > 1:
        fail(f"{name} mixes the devices {sorted(map(str, devices))}")
    return gpus.pop() if gpus else CPU


class SimulatedDevice(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name in ("__get__", "__set__"):
            name = f"{getattr(func.__self__, '__name__', '')}.{name}"
        if name in OWN_VERSIONS:
            return OWN_VERSIONS[name](*args, **kwargs)
        if name in ANY_DEVICES or func is torch.device:
            return func(*args, **kwargs)
        if name in ("as_tensor", "asarray") and isinstance(args[0], Tensor):
            return move(args[0], device=kwargs.get("device"), dtype=kwargs.get("dtype"))

        if kwargs.pop("pin_memory", False):
            return pin(func(*args, **kwargs))

        device = common_device(name, args, kwargs)
        if device.type == "cuda" and name in ("numpy", "__array__"):
            fail(f"a tensor on {device} is given to NumPy")
        if device.type == "cuda" and name in READS:
            wait(name)
        if kwargs.get("device") is not None:
            device = resolved(kwargs["device"])
            kwargs["device"] = CPU if device.type == "cuda" else device
        if device.type != "cuda":
            return func(*args, **kwargs)
        if name in ("tensor", "as_tensor", "new_tensor"):
            wait(f"{name}, which copies from the host,")
        try:
            return place(as_on_cuda(func, name, args, kwargs), device)
        except RuntimeError as error:
            if "can't allocate memory" in str(error):
                raise torch.OutOfMemoryError("CUDA out of memory.") from None
            raise


def as_on_cuda(func, name, args, kwargs):
    if name in AUTOCAST_TO_FP32 and torch.is_autocast_enabled("cpu") and args[0].is_floating_point():
        args = (args[0].float(), *args[1:])
    if func is functional.dropout and kwargs["training"] and kwargs["p"]:
        return torch.native_dropout(args[0], kwargs["p"], True)[0]
    is_half_attention = name == "scaled_dot_product_attention" and args[0].dtype != torch.float32
    if is_half_attention and state.waits_forbidden and torch.backends.cuda.cudnn_sdp_enabled():
        fail("cuDNN attention may be chosen for an update")
    return func(*args, **kwargs)


@contextmanager
def setting(**values):
    before = {name: getattr(state, name) for name in values}
    vars(state).update(values)
    try:
        yield
    finally:
        vars(state).update(before)


def wrap(owner, name):
    """Puts the decorated function in the place of `owner.name`, and gives it the original as its first argument."""

    def replace(wrapper):
        original = getattr(owner, name)
        setattr(owner, name, functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs)))

    return replace


def simulate_driver():
    def capability(device=None):
        return CAPABILITIES[described_gpus()[1]]

    vars(torch.cuda).update(
        is_available=lambda: described_gpus()[0] > 0,
        device_count=lambda: described_gpus()[0],
        get_device_name=lambda device=None: described_gpus()[1],
        get_device_capability=capability,
        get_arch_list=lambda: ["sm_75", "sm_80", "sm_90"],
        is_bf16_supported=lambda including_emulation=True: including_emulation or capability() >= (8, 0),
        is_current_stream_capturing=lambda: False,
        current_device=lambda: state.current,
        set_device=lambda device: setattr(state, "current", resolved(device).index),
        manual_seed=torch.default_generator.manual_seed,
        synchronize=lambda device=None: wait("synchronize"),
        max_memory_allocated=lambda device=None: state.peak_bytes,
        reset_peak_memory_stats=lambda device=None: setattr(state, "peak_bytes", state.bytes),
    )

    def as_cpu(original, *args, **kwargs):
        args = ["cpu" if isinstance(each, str) and each == "cuda" else each for each in args]
        return original(*args, **kwargs | ({"device_type": "cpu"} if kwargs.get("device_type") == "cuda" else {}))

    wrap(torch.autocast, "__init__")(as_cpu)
    wrap(torch, "is_autocast_enabled")(as_cpu)
    wrap(torch, "get_autocast_dtype")(as_cpu)

    @wrap(torch._C, "_group_tensors_by_device_and_dtype")
    def group(original, *args):
        return {(device_of(lists[0][0][0]), dtype): lists for (_, dtype), lists in original(*args).items()}


def simulate_nccl():
    """gloo does the work. Like NCCL, the default group then takes only this process's own GPU."""

    @wrap(dist, "init_process_group")
    def init(original, backend, device_id=None, **options):
        state.backend = backend
        return original("gloo", **options)

    def collective(original, tensor, *args, group=None, **options):
        expected = resolved("cuda") if group is None and state.backend == "nccl" else CPU
        if device_of(tensor) != expected:
            fail(f"{original.__name__} is given a tensor on {device_of(tensor)}, and its group works on {expected}")
        return original(tensor, *args, group=group, **options)

    wrap(dist, "all_reduce")(collective)
    wrap(dist, "broadcast")(collective)


def forbid_network(event, args):
    connects = event == "socket.connect" and args[0].family != socket.AF_UNIX
    looks_up = event in ("socket.getaddrinfo", "socket.gethostbyname") and args[0] not in ("localhost", "127.0.0.1")
    if connects or looks_up:
        fail(f"a network call, {event} to {args[1] if connects else args[0]}")


def forbid_waits_in_updates():
    from bertsmith.training.loop import MeanLoss
    from bertsmith.training.precision import Overflows
    from bertsmith.training.step import TrainStep

    for owner, name in ((TrainStep, "update"), (MeanLoss, "add"), (Overflows, "note")):
        setattr(owner, name, setting(waits_forbidden=True)(getattr(owner, name)))


def install():
    simulate_driver()
    simulate_nccl()
    sys.addaudithook(forbid_network)

    # A mode belongs to one thread, and torch suspends it for the backward pass, which may recompute layers.
    @wrap(threading.Thread, "_bootstrap_inner")
    def in_thread(original, thread):
        with SimulatedDevice():
            original(thread)

    @wrap(torch.autograd, "_engine_run_backward")
    def in_backward(original, *args, **kwargs):
        with SimulatedDevice(), setting(in_backward=True):
            return original(*args, **kwargs)

    # Gradient checkpointing compares devices, from inside operations, where it cannot see the marks.
    checkpoint._allowed_determinism_checks_to_fns["default"] = lambda tensor: (tensor.shape, tensor.dtype)
    forbid_waits_in_updates()
    SimulatedDevice().__enter__()
