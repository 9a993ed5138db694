"""Each wording gives its backend and figures. Those with a source are written around the figures of that report."""

import json

import pytest
from memory_errors import THIRD_PARTY_FILES, message, needs_third_party_files

import memfit
from memfit.core.units import GIB, KIB, MIB

FIGURES = "requested_bytes", "capacity_bytes", "allocated_bytes", "reserved_bytes", "free_bytes"
OLD = "RuntimeError: {} out of memory. Tried to allocate 3.00 GiB (GPU 1; 16.00 GiB total capacity; 12.00 GiB already allocated; {}"  # noqa: E501
SAMPLES = {
    "1.0": (OLD.format("CUDA", "2.00 GiB free; 1024.00 MiB cached)"), "cuda", 3, 16, 12, 13, 2),
    "1.4": (
        OLD.format("HIP", "0 bytes free; 15.00 GiB allowed; 14.00 GiB reserved in total)"),
        "rocm",
        3,
        16,
        12,
        14,
        0,
    ),
    "ipex": (OLD.format("XPU", "14.00 GiB reserved in total by PyTorch)"), "xpu", 3, 16, 12, 14, None),
    "cut in a word": (OLD.format("CUDA", "2.00 GiB fr"), "cuda", 3, 16, 12, None, 2),
    "cut in a number": (OLD.format("CUDA", "2.00 GiB free; 1"), "cuda", 3, 16, 12, None, 2),
    "cut at the start": (OLD.format("CUDA", "2.00 GiB free")[34:], "cuda", 3, 16, 12, None, 2),
    "abridged": (
        "HIP out of memory. Tried to allocate 1.00 GiB. GPU 3 ... 0 bytes is free.",
        "rocm",
        1,
        *[None] * 3,
        0,
    ),
    "reworded": (
        "Tried to allocate 6.00 GiB. GPU 1 has 48.00 GiB, of which 2.00 GiB is free",
        "cuda",
        6,
        48,
        None,
        None,
        2,
    ),
    "2.1": (message().replace("capacity", "capacty"), "cuda", 0.5, 24, 23, 23.25, 0.125),
    "2.3": (message().replace("GPU 0", "GPU \x01"), "cuda", 0.5, 24, 23, 23.25, 0.125),
    "2.3 on GPU 0": (message().partition("0 has")[0], "cuda", 0.5, None, None, None, None),
    "private pools": (
        message().replace("PyTorch, and", "PyTorch, with 3.00 GiB allocated in private pools (e.g., CUDA Graphs), and"),
        *("cuda", 0.5, 24, 23, 23.25, 0.125),
    ),
    "underflow": (message(unused=2**64), "cuda", 0.5, 24, 23, None, 0.125),
    "read from a picture": ("0utOfMemoryError: CUDA outof memory.Tried to allocate 2.00 G1B", "cuda", 2, *[None] * 4),
    "AIFSH/ComfyUI-ChatTTS#9": (
        "Allocation on device 0 would exceed allowed memory. (out of memory)\nCurrently allocated     : 6.89 GiB\n"
        "Requested   : 320.00 MiB\nDevice limit            : 23.69 GiB\nFree (according to CUDA): 2.94 MiB\n"
        "PyTorch limit (set by user-supplied memory fraction)\n     : 17179869184.00 GiB",
        *("cuda", 320 * MIB / GIB, 23.69, 6.89, None, 2.94 * MIB / GIB),
    ),
    "mps": (
        "MPS backend out of memory (MPS allocated: 16.50 GB, other allocations: 1.25 GB, max allowed: 18.00 GB). "
        "Tried to allocate 512.00 MB on private pool.",
        *("mps", 0.5, 18, 16.5, None, None),
    ),
    "jwohlwend/boltz#14": ("RuntimeError: Invalid buffer size: 9.02 GB", "mps", 9.02, *[None] * 4),
    "intel/torch-xpu-ops#3011": (
        message(4.66 * GIB, 5.65 * GIB, 195.5 * KIB, 1.81 * MIB, 5.65 * GIB).replace("CUDA out", "XPU out"),
        *("xpu", 4.66, 5.65, 195.5 * KIB / GIB, (195.5 * KIB + 1.81 * MIB) / GIB, 5.65),
    ),
    "LargeWorldModel/LWM#60": (
        "RESOURCE_EXHAUSTED: XLA:TPU compile permanent error. Ran out of memory in memory space hbm. Used 21.95G of "
        "15.48G hbm.\n Exceeded hbm capacity by 6.47G.",
        *("xla", 21.95, 15.48, None, None, None),
    ),
    "xla buffer": (
        "Error allocating device buffer: Attempting to allocate 2.00G. That was not possible. There are 512.00M free.",
        *("xla", 2, None, None, None, 0.5),
    ),
    "jax": (f"RESOURCE_EXHAUSTED: Out of memory while trying to allocate {GIB} bytes.", "xla", 1, *[None] * 4),
    "windows": (f"DefaultCPUAllocator: not enough memory: you tried to allocate {GIB} bytes.", "cpu", 1, *[None] * 4),
    "numpy": ("MemoryError: Unable to allocate 112. GiB for an array with shape (3, 4)", "host", 112, *[None] * 4),
    "nccl": (f"gpu3:81:99 [0] alloc.h:103 NCCL WARN Failed to CUDA calloc {GIB} bytes", "cuda", 1, *[None] * 4),
    "npu": (OLD.format("NPU", "12.00 GiB current active; 2.00 GiB free)"), "npu", 3, 16, 12, None, 2),
    "cut after the capacity": (OLD.format("CUDA", "").partition(" capacity")[0], "cuda", 3, 16, None, None, None),
    "the request alone": ("it says Tried to allocate 512.00 MiB", "cuda", 0.5, *[None] * 4),
    "xla's table": (
        "Attempting to reserve 4.00G at the bottom of memory. That was not possible. There are 2.00G free, 0B "
        "reserved, and 2.00G reservable.;\nHBM capacity 8.00G:\n  Currently allocated:  6.00G (6,442,450,944 bytes)",
        *("xla", 4, 8, 6, None, 2),
    ),
    "cupy": (
        f"Out of memory allocating {GIB:,} bytes (allocated so far: {2 * GIB:,} bytes).",
        *("cuda", 1, None, 2, None, None),
    ),
    "ray": (
        "Task was killed due to the node running low on memory.\nMemory on the node where the task (memory "
        "used=2.00GB) was running was 61.00GB / 64.00GB (0.953125)",
        *("host", None, 64, 61, None, None),
    ),
    "mmap": (f"unable to mmap {GIB} bytes from file <a.bin>: Cannot allocate memory (12)", "host", 1, *[None] * 4),
    "pinned": (f"failed to alloc {GIB} bytes on host: CUDA_ERROR_OUT_OF_MEMORY", "host", 1, *[None] * 4),
    "triton": (f"out of resource: shared memory Required: {2 * GIB} Hardware limit: {GIB}", "cuda", 2, 1, *[None] * 3),
    "tensorflow": ("Allocator (GPU_0_bfc) ran out of memory trying to allocate 2.00GiB (", "cuda", 2, *[None] * 4),
    "tensorflow's host": ("Allocator (mklcpu) ran out of memory trying to allocate 2.00GiB", "cpu", 2, *[None] * 4),
    "stream executor": (
        f"failed to allocate 1.00G ({GIB + 512} bytes) from device: CUDA_ERROR_OUT_OF_MEMORY: out of memory",
        *("cuda", 1 + 512 / GIB, None, None, None, None),
    ),
    "tpu request": (f"Failed to allocate request for 1.00GiB ({GIB}B) on device ordinal 3", "xla", 1, *[None] * 4),
    "onnx": (f"Failed to allocate memory for requested buffer of size {GIB}", "cuda", 1, *[None] * 4),
    "directml": (
        f"Could not allocate tensor with {GIB} bytes. There is not enough GPU video memory available!",
        *("directml", 1, None, None, None, None),
    ),
    "dynet": (f"CPU memory allocation failed n={GIB} align=16", "cpu", 1, *[None] * 4),
    "rust": (f"memory allocation of {GIB} bytes failed", "host", 1, *[None] * 4),
    "arrow": (f"pyarrow.lib.ArrowMemoryError: realloc of size {GIB} failed", "host", 1, *[None] * 4),
    "nccl's segment": (f"Error while creating shared memory segment nccl-a1 (size {GIB})", "host", 1, *[None] * 4),
    "nccl's file": (f"NCCL WARN Error: failed to extend /dev/shm/nccl-a1 to {GIB} bytes", "host", 1, *[None] * 4),
}
WITHOUT_FIGURES = {
    "Look up `hipErrorOutOfMemory' in https://example.org/errors": ("rocm", "activations"),
    "Aborting with error : HSA_STATUS_ERROR_OUT_OF_RESOURCES": ("rocm", "activations"),
    "Native API returns: -5 (PI_ERROR_OUT_OF_RESOURCES)": ("xpu", "activations"),
    "level_zero backend failed with error: 40 (UR_RESULT_ERROR_OUT_OF_RESOURCES)": ("xpu", "activations"),
    "Insufficient Memory (00000008:kIOGPUCommandBufferCallbackErrorOutOfMemory)": ("mps", "activations"),
    "ERROR - !!! The node failed !!! Allocation on device ": ("cuda", "activations"),
    "kernel: Killed process 42 (python3) total-vm:9000kB, anon-rss:8000kB": ("host", "host-memory"),
    "NCCL WARN Call to ibv_reg_mr failed with error Cannot allocate memory": ("host", "not-device-memory"),
    "unable to allocate shared memory(shm) for file </torch_1_2_3>: No space left": ("host", "not-device-memory"),
    "9.0 GiB KV cache is needed, which is larger than the available KV cache memory": ("cuda", "activations"),
    "Free memory on device on startup is less than desired GPU memory utilization": ("cuda", "other-process"),
    "torch.AcceleratorError: CUDA error: out of memory": ("cuda", "activations"),
    "RuntimeError: HIP error: out of memory": ("rocm", "activations"),
    "cuda failed with error 2 out of memory": ("cuda", "activations"),
    "NCCL WARN Cuda failure 2 'out of memory'": ("cuda", "activations"),
    "CUDA out of memory. Tried to allocate more than 1EB memory.": ("cuda", "shape-bug"),
    "HIP out of memory. Tried to allocate more than 1EB memory.": ("rocm", "shape-bug"),
    'NVML_SUCCESS == r INTERNAL ASSERT FAILED at "c10/cuda/CUDACachingAllocator.cpp":9': ("cuda", "activations"),
    "ValueError: No available memory for the cache blocks.": ("cuda", "weights"),
    "ValueError: Some modules are dispatched on the CPU or the disk.": ("cuda", "weights"),
    "(raylet) 10 Workers (tasks / actors) killed due to memory pressure (OOM)": ("host", "host-memory"),
    "2031-01-02T03:04:05.678Z Killed": ("host", "host-memory"),
    "<p>Killed</p>": ("host", "host-memory"),
    "RuntimeError: cuDNN error: CUDNN_STATUS_NOT_INITIALIZED": ("cuda", "not-device-memory"),
    "FATAL ERROR :: MODULE:PT_DEVMEM Allocation failed": ("hpu", "activations"),
    "ResourceExhaustedError: OOM when allocating tensor with shape[8,512]": ("cuda", "activations"),
    "Ran out of memory in memory space vmem.": ("xla", "not-device-memory"),
    "RuntimeError: No executable batch size found, reached zero.": ("cuda", "weights"),
    "RuntimeError: posix_memalign(&data, gAlignment, nbytes) == 0. 12 vs 0": ("cpu", "host-memory"),
    "OSError: [Errno 12] Cannot allocate memory": ("host", "host-memory"),
    "  data = f.read()\nMemoryError\n": ("host", "host-memory"),
    "slurmstepd: error: Detected 1 oom_kill event in StepId=77.0.": ("host", "host-memory"),
    "    Reason:       OOMKilled": ("host", "host-memory"),
    "Process finished with exit code 137 (interrupted by signal 9: SIGKILL)": ("host", "host-memory"),
    "['python', 'run.py'] exits with return code = -9\n2031-01-02 03:04:05 bye": ("host", "host-memory"),
    "job.sh: line 9: 4242 Killed                  python run.py": ("host", "host-memory"),
    " 12%|#2   | 12/100 [00:05<00:40,  2.1it/s]Killed\n$ ": ("host", "host-memory"),
    "Your session crashed after using all available RAM.": ("host", "host-memory"),
    "DataLoader worker (pid 5) is killed by signal: Killed.": ("host", "host-memory"),
    "DataLoader worker (pid 5) is killed by signal: Bus error.": ("host", "not-device-memory"),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_figures_are_read(name):
    text, backend, *sizes_gib = SAMPLES[name]
    diagnosis = memfit.explain(text)
    assert diagnosis.backend == backend
    expected = [None if each is None else pytest.approx(each * GIB, abs=1) for each in sizes_gib]
    assert [getattr(diagnosis, figure) for figure in FIGURES] == expected


@pytest.mark.parametrize("text", WITHOUT_FIGURES)
def test_a_message_without_figures_is_given_none(text):
    diagnosis = memfit.explain(text)
    assert (diagnosis.backend, diagnosis.cause) == WITHOUT_FIGURES[text]
    assert {getattr(diagnosis, figure) for figure in FIGURES} == {None}


@pytest.mark.parametrize(
    "text",
    [
        "epoch 3, loss 0.5, max memory allocated: 12.00 GiB",
        "Sample 7: Four Soldiers Killed\nSample 8: he was killed by a tree",
        "    if 'CUDA out of memory.' in str(error):\nValueError: shapes differ",
        "    except MemoryError:\nKeyError: 3",
        '"OOMKilled": false, "ExitCode": 1370',
        "Lower the batch if you meet CUDA out of memory while training",
        "RuntimeError: posix_memalign(&data, gAlignment, nbytes) == 0. 22 vs 0",
        "Invalid buffer size: 12. Give a power of two.",
        "(raylet) 0 Workers (tasks / actors) killed due to memory pressure (OOM), 2 Workers crashed",
        "RuntimeError: CUDA error: device-side assert triggered",
    ],
)
def test_other_talk_of_memory_is_no_error(text):
    with pytest.raises(memfit.InputError, match="holds no memory error"):
        memfit.explain(text)


def test_a_cut_off_message_does_not_borrow_the_figures_of_the_next():
    diagnosis = memfit.explain("CUDA out of memory. Tried to allocate 9.00 GiB. GPU \n" + message())
    assert (diagnosis.requested_bytes, diagnosis.capacity_bytes) == (GIB // 2, 24 * GIB)
    assert "2 failed requests" in diagnosis.notes[0]


def test_a_message_does_not_borrow_the_overflow_of_the_next():
    assert memfit.explain(message() + "\nCUDA out of memory. Tried to allocate more than 1EB").cause == "activations"


@needs_third_party_files
def test_the_reference_logs():
    rows = json.loads((THIRD_PARTY_FILES / "oom-logs" / "expected.json").read_text())
    for row in rows:
        diagnosis, expected = memfit.explain(THIRD_PARTY_FILES / "oom-logs" / row["file"]), row["expected"]
        assert [getattr(diagnosis, key) for key in ("backend", *FIGURES)] == [
            expected[k] for k in ("backend", *FIGURES)
        ]
        may_differ = not row["cause_evident_from_text"] and diagnosis.confidence == "low"
        assert diagnosis.cause == expected["cause"] or may_differ, row["file"]
        assert diagnosis.phase in (expected["phase"], "unknown"), row["file"]
