"""Errors that name no backend, that have lost their message, or that are in words which no row knows."""

import pytest
from memory_errors import message, traceback

import memfit
from memfit.core.units import GIB
from memfit.diagnosis.logs import PIECE_SIZE

HEADLESS = message().partition("memory. ")[2]
TENSORFLOW = "OOM when allocating tensor with shape[8,512] and type float on /job:localhost/device:{}:0"
BFC = "W bfc_allocator.cc:9] Allocator ({}) ran out of memory trying to allocate 1.00GiB{}"


@pytest.mark.parametrize(
    ("text", "backend"),
    [
        (HEADLESS, "cuda"),
        (HEADLESS.replace("CUDA_ALLOC", "HIP_ALLOC"), "rocm"),
        (TENSORFLOW.format("GPU"), "cuda"),
        (TENSORFLOW.format("XPU"), "xpu"),
        (BFC.format("XPU_0_bfc", ""), "xpu"),
        ("torch 2.9.0+rocm6.4\nValueError: No available memory for the cache blocks.", "rocm"),
        ("torch 2.9.0+rocm6.4\n" + "step\n" * 50 + "ValueError: No available memory for the cache blocks.", "cuda"),
        ("RuntimeError: [Metal] Command buffer failed: Insufficient Memory", "mps"),
    ],
)
def test_an_unnamed_backend_is_taken_from_the_lines_around_and_never_silently(text, backend):
    diagnosis = memfit.explain(text)
    assert diagnosis.backend == backend
    assert ("CUDA is assumed" if backend == "cuda" else "it is taken from") in diagnosis.notes[0]


def test_a_named_backend_is_not_overruled():
    diagnosis = memfit.explain("ROCm and XPU: not found\n" + message())
    assert (diagnosis.backend, diagnosis.notes) == ("cuda", ())


@pytest.mark.parametrize(
    "line",
    [
        "starting up: OutOfMemoryError",
        "* **Type:** torch.OutOfMemoryError",
        "OutOfMemoryError                Traceback (most recent call last)",
        "ray.exceptions.RayTaskError(OutOfMemoryError): ray::Worker.start()",
    ],
)
def test_the_class_alone_is_enough_to_read_the_stack(line):
    diagnosis = memfit.explain(line + "\n" + traceback("torch/nn/modules/module.py _apply module._apply(fn)"))
    assert (diagnosis.phase, diagnosis.candidates) == ("load", ("weights", "other-process"))
    assert diagnosis.confidence == "low"


@pytest.mark.parametrize(
    ("text", "backend", "cause"),
    [
        ("RuntimeError: the engine ran out of GPU memory", "cuda", "activations"),
        ("Error: the runner stopped: unable to allocate CUDA1 buffer", "cuda", "activations"),
        ("RuntimeError: Not enough memory. Please try a smaller fraction.", "cuda", "activations"),
        ("  what():  hipStreamCreate(&s) out of memory", "rocm", "activations"),
        ("ValueError: insufficient CPU memory for the offloaded layers", "host", "host-memory"),
        ("RuntimeError: not enough GPU memory, and the CPU is not allowed", "cuda", "activations"),
    ],
)
def test_an_unknown_wording_is_admitted_and_never_confident(text, backend, cause):
    diagnosis = memfit.explain(text)
    assert (diagnosis.backend, diagnosis.cause, diagnosis.confidence) == (backend, cause, "low")
    assert "does not know this wording" in diagnosis.notes[0] and diagnosis.deciding_fact


def test_weak_messages_do_not_use_up_the_search_for_a_complete_one():
    lines = ["RuntimeError: not enough memory"] * 20 + [message().partition(" GPU")[0], "", "", message(GIB)]
    diagnosis = memfit.explain("".join(line.ljust(PIECE_SIZE - 1) + "\n" for line in lines))
    assert (diagnosis.requested_bytes, diagnosis.capacity_bytes) == (GIB, 24 * GIB)


@pytest.mark.parametrize(
    "text",
    [
        "AttributeError: module 'torch' has no attribute 'OutOfMemoryError'",
        "    except torch.cuda.OutOfMemoryError:\nKeyError: 3",
        "    raise OutOfMemoryError\nKeyError: 3",
        "Use a smaller batch if there is not enough memory",
        "RuntimeError: CUDA error: an illegal memory access was encountered",
        "IndexError: index 9 is out of range for the memory bank",
        "ValueError: not enough values to unpack from memory",
        "RuntimeError: CUDA driver version is insufficient for CUDA runtime version",
        "Checking the allocation on device 0",
        "Killed process 77 at the user's request",
        BFC.format("GPU_0_bfc", " with freed_by_count=0. The caller indicates that this is not a failure"),
    ],
)
def test_look_alikes_are_still_refused(text):
    with pytest.raises(memfit.InputError, match="holds no memory error"):
        memfit.explain(text)


@pytest.mark.parametrize(
    ("text", "phase"),
    [
        (message() + "\nThe model failed to load", "load"),
        ("Error loading model: " + message(), "load"),
        ("Node Type: CheckpointLoaderSimple\nMessage: Allocation on device", "load"),
        ("Node Type: ImageLoader\nMessage: Allocation on device", "unknown"),
        ("Failed to load the model, so trying its mirror\n" + "working\n" * 20 + message(), "unknown"),
        (traceback("app/net.py forward y = f(x)") + message() + "\nThe model failed to load", "forward"),
    ],
)
def test_words_beside_the_error_stand_in_for_missing_frames(text, phase):
    assert memfit.explain(text).phase == phase


@pytest.mark.parametrize("unit", ["Error: ", "error: cpu ", "Allocator (", "Killed process 1 ", "loading "])
def test_repeated_openings_do_not_hang(unit):
    assert memfit.explain(unit * (60_000 // len(unit)) + message()).capacity_bytes == 24 * GIB
