"""Every private PyTorch name that the simulator uses. `tests/simulator` exercises each."""

import ctypes
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, ClassVar

import torch
import torch.utils._device
from torch.utils import backend_registration
from torch.utils._pytree import tree_map_only as tree_map_only

from memfit.core.errors import SimulationError
from memfit.core.patches import around, replace, replacing, stop_at_moved

_C: Any = torch._C
Op = torch._ops.OpOverload

# Training imports this module too, and on XLA it runs on an older release.
_CAN_SIMULATE = torch.__version__ >= "2.11.0.dev0"
_DeviceGuard: Any = _C._acc.DeviceGuard if _CAN_SIMULATE else object

_CPU_KEYS = _C.DispatchKeySet(_C.DispatchKey.CPU)
_AUTOCAST_KEYS = _C.DispatchKeySet(_C.DispatchKey.AutocastPrivateUse1)
_SET_STORAGE = torch.ops.aten.set_.source_Storage_storage_offset
_DEVICE_ID_OFFSET = 12  # In dlpack.h's DLTensor it follows the data's address and the device's type.
_capsule_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)

storage_key: Callable[[torch.Tensor], int] = _C._storage_id
has_storage: Callable[[torch.Tensor], bool] = _C._has_storage
backend_name: Callable[[], str] = _C._get_privateuse1_backend_name
next_node_number: Callable[[], int] = _C._autograd._get_sequence_nr


def register_backend(name: str, module: object) -> None:
    """Make `name` a device type. This cannot be undone, and it takes over `torch.accelerator`."""
    if not _CAN_SIMULATE:
        raise SimulationError(
            f"Predicting needs torch 2.11 or later, and this is {torch.__version__}. Run "
            "`pip install --upgrade torch`, in an environment without torch_xla, which needs its own release."
        )
    guard = _ErrorSafeGuard()
    if name == "cuda":
        # c10/core/DeviceType.cpp refuses "cuda" but lowers the case of the name that it is given, and Device.cpp
        # tries that name before its own. So every "cuda" in every thread means this backend, with nothing translated.
        _C._rename_privateuse1_backend("CUDA")
        _C._acc.register_python_privateuseone_hook(backend_registration._DummyPrivateUse1Hook())
        _C._acc.register_python_privateuseone_device_guard(guard)
    else:
        backend_registration._setup_privateuseone_for_python_backend(name, backend_module=module, device_guard=guard)

    @around(torch.autograd, "_engine_run_backward")
    def run_backward_and_reraise(run_backward: Any, *args: Any, **kwargs: Any) -> Any:
        guard.errors.clear()
        try:
            return run_backward(*args, **kwargs)
        except Exception as symptom:
            raise (guard.errors.pop() if guard.errors else symptom) from None


class _ErrorSafeGuard(_DeviceGuard):  # type: ignore[misc]
    """C++ destructors call `type_` while an error from a hook is pending, and abort if it is still there after."""

    errors: ClassVar[list[BaseException]] = []  # With an instance dict, `type_` is not found while an error is pending.
    _type = _C._autograd.DeviceType.PrivateUse1
    _raise_pending_error = ctypes.pythonapi.PyErr_Occurred  # ctypes raises whatever is pending after a call.

    def type_(self) -> Any:
        try:
            self._raise_pending_error()
        except BaseException as error:
            self.errors.append(error)
        return self._type


def find_op(name: str) -> Op:
    """`mm.out`, or `dropout` for the default overload."""
    packet, _, overload = name.partition(".")
    op = getattr(getattr(torch.ops.aten, packet, None), overload or "default", None)
    return op or stop_at_moved(f"torch.ops.aten.{name}")


def schema(op: Op) -> Any:
    return op._schema


def numbers_as_tensors(op: Op, args: Sequence[Any]) -> Sequence[Any]:
    """A scalar that C++ wrapped as a tensor reaches Python as a number again, which few ops will take back."""
    if _C._should_allow_numbers_as_tensors(op.__name__.partition(".")[0]):
        return args
    return [
        torch.tensor(value, device="cpu")
        if isinstance(value, (int, float)) and str(argument.type) == "Tensor"
        else value
        for value, argument in zip(args, op._schema.arguments, strict=False)
    ]


def has_kernel(name: str, key: str) -> bool:
    """False too for an op that this release lacks."""
    return _C._dispatch_has_kernel(f"aten::{name}") and _C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", key)


def cpu_ops() -> Iterator[Op]:
    """Those of aten that reach the CPU whole: autograd has broken the others into these."""
    keys = "CPU", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"
    for name in sorted({name for key in keys for name in _C._dispatch_get_registrations_for_dispatch_key(key)}):
        if name.startswith("aten::") and not has_kernel(name := name[len("aten::") :], "CompositeImplicitAutograd"):
            yield find_op(name)


def tensor_without_data(
    address: int, size_bytes: int, device: torch.device, dtype: torch.dtype, shape: Any, stride: Any, index: int = 0
) -> tuple[torch.Tensor, torch.UntypedStorage]:
    """A tensor that points nowhere, and an object that lives exactly as long as its storage.

    A storage that Python has seen counts as shared, and autograd then adds gradients out of place
    where a real run adds in place. The trip through DLPack gives one that Python has not seen.
    """
    keeper = _C._construct_storage_from_data_pointer(address, device, size_bytes)
    tensor = set_storage(_C._acc.create_empty_tensor((0,), dtype), keeper, 0, shape, stride)
    capsule = _C._to_dlpack(tensor)
    if index:  # PyTorch makes a Python backend's tensors only on its first device.
        ctypes.c_int32.from_address(_capsule_address(capsule, b"dltensor") + _DEVICE_ID_OFFSET).value = index
    return _C._from_dlpack(capsule), keeper


def host_storage_at(address: int, size_bytes: int) -> torch.UntypedStorage:
    return _C._construct_storage_from_data_pointer(address, torch.device("cpu"), size_bytes)


def set_storage(tensor: torch.Tensor, storage: torch.UntypedStorage, *offset_shape_stride: Any) -> torch.Tensor:
    return _SET_STORAGE.redispatch(_CPU_KEYS, tensor, storage, *offset_shape_stride)


def run_cpu_kernel(op: Op, *args: Any, **kwargs: Any) -> Any:
    """For ops that touch only sizes and strides, where the CPU's kernel serves any device."""
    return op.redispatch(_CPU_KEYS, *args, **kwargs)


def running_node_number() -> int | None:
    """The sequence number of the autograd node that is running, or None outside backward."""
    node = _C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def has_saved_tensors_hooks() -> bool:
    return _C._autograd._top_saved_tensors_default_hooks(False) is not None


def without_autocast() -> Any:
    return _C._ExcludeDispatchKeyGuard(_AUTOCAST_KEYS)


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def sdpa_backend_enabled(name: str) -> bool:
    """Whether `sdpa_kernel` allows `flash`, `efficient`, `cudnn` or `math`."""
    return getattr(_C, f"_get_{'mem_efficient' if name == 'efficient' else name}_sdp_enabled")()


def sdpa_priority() -> list[int]:
    """The values of `SDPBackend`, in the order that `sdpa_kernel(set_priority=True)` last set."""
    return list(_C._get_sdp_priority_order())


def memory_changes(profiler: Any) -> list[tuple[int, int]]:
    """The CPU allocator's own events in a finished profile, in order: nanoseconds, and bytes taken or released."""
    events = profiler.profiler.kineto_results.events()
    changes = [(event.start_ns(), event.nbytes()) for event in events if event.name() == "[memory]"]
    return sorted(changes, key=lambda change: change[0])


def temporary_kernels() -> AbstractContextManager[torch.library.Library]:
    return torch.library._scoped_library("aten", "IMPL")


@contextmanager
def replacing_fsdp_helpers(allocate: Any, release: Any, chunk: Any) -> Iterator[None]:
    """The functions with which FSDP2 gives a tensor its storage, takes it away, and cuts a weight into shards."""
    from torch.distributed.fsdp._fully_shard import _fsdp_param, _fsdp_param_group

    with (
        replacing(_fsdp_param, alloc_storage=allocate, free_storage=release, _chunk_with_empty=chunk),
        replacing(_fsdp_param_group, alloc_storage=allocate),  # It imports the name, for a group of one rank.
    ):
        yield


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a DTensor, and any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


@contextmanager
def never_pinning() -> Iterator[None]:
    """DDP's C++ asks for pinned memory, which a backend written in Python cannot give, and then checks it."""
    kernel, last_asked = torch.library.get_kernel("aten::empty_strided", "CPU"), [0]

    def unpinned(keys: Any, *args: Any, **kwargs: Any) -> Any:
        tensor = kernel.call_boxed(keys, *args, **kwargs | {"pin_memory": False})
        if kwargs.get("pin_memory"):
            last_asked[0] = storage_key(tensor)
        return tensor

    with temporary_kernels() as library:
        with warnings.catch_warnings(action="ignore"):  # That a kernel is overridden.
            library.impl("empty_strided", unpinned, "CPU", with_keyset=True, allow_override=True)
            library.impl(
                "is_pinned",
                lambda tensor, device=None: storage_key(tensor) == last_asked[0],
                "CPU",
                allow_override=True,
            )
        yield


def wrap_composites(names: Sequence[str], wrapper: Callable[..., Any]) -> torch.library.Library:
    """Like `around`, for ops that C++ builds from others. It lasts as long as the library."""
    library = torch.library.Library("aten", "IMPL")
    for name in names:
        original = functools.partial(torch.library.get_kernel(find_op(name), "CPU").call_boxed, _CPU_KEYS)
        with warnings.catch_warnings(action="ignore"):  # That a kernel is overridden.
            library.impl(name, functools.partial(wrapper, original), "CompositeImplicitAutograd")
    return library


def mark_cuda_initialized(current_device: Callable[[], int], exchange_device: Callable[[int], int]) -> None:
    replace(torch.cuda, _initialized=True, _exchange_device=exchange_device, _maybe_exchange_device=exchange_device)
    for name in ("_accelerator_exchangeDevice", "_accelerator_maybeExchangeDevice"):
        replace(_C, **{name: functools.partial(exchange_device)})  # Dynamo refuses one function under two names.
    replace(_C, _accelerator_getDeviceIndex=current_device)


def replace_allocator_calls(configure: Callable[[str], None], snapshot: Callable[..., Any]) -> None:
    replace(_C, _accelerator_setAllocatorSettings=configure)
    snapshots = dict.fromkeys(("memory_snapshot", "_record_memory_history", "_snapshot", "_dump_snapshot"), snapshot)
    replace(torch.cuda, torch.cuda.memory, _set_allocator_settings=configure, **snapshots)


def parse_to(*args: Any, **kwargs: Any) -> tuple[torch.device | None, torch.dtype | None, Any]:
    """The device, dtype and memory format that the arguments of `Tensor.to` ask for."""
    kwargs.pop("copy", None)
    device, dtype, _, memory_format = _C._nn._parse_to(*args[:3], **kwargs)
    return device, dtype, memory_format


def fix_factory_list() -> None:
    """`with torch.device(...)` knows factories by identity, and lists them at first use: do that before patching."""
    torch.utils._device._device_constructors()


def print_through(host_copy: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """PyTorch formats a tensor with dozens of ops, each of which would be a guess."""

    @around(torch._tensor_str, "_tensor_str")
    def from_host(original: Any, tensor: torch.Tensor, indent: int) -> str:
        return original(host_copy(tensor), indent)
