"""The largest jobs that memfit takes, past which a simulation would need minutes or gigabytes, and the limits that
`ulimit -v` and `ulimit -d` put on its own memory, as shared clusters do."""

import errno
import re
import sys
from collections.abc import Mapping
from typing import Any

from memfit.core.errors import InputError, MemfitError, summarise
from memfit.core.job import Job, Recipe
from memfit.core.units import format_bytes

MAX_TOKENS = 2**24
MAX_IMAGE_SIZE = 2**14
MAX_GRAD_ACCUM = 2**12
MAX_DEVICES = 2**14
MAX_PIPELINE_DEVICES, MAX_PIPELINE_MICRO_BATCHES = 64, 256
MAX_SIZES = 64
MAX_EVAL_BATCHES = 2**14
MAX_GENERATED_TOKENS = 2**10
# Micro-batches that are simulated. The first makes the gradients, the second adds to them, and the third follows one
# that did. The rest repeat it.
MAX_MICRO_STEPS = 3

_CONFIG_LIMITS = {
    512: "num_hidden_layers n_layer n_layers num_layers num_decoder_layers encoder_layers decoder_layers",
    2**17: "hidden_size n_embd d_model dim num_attention_heads n_head num_heads head_dim d_kv",
    2**20: "intermediate_size n_inner d_ff hidden_dim ffn_dim encoder_ffn_dim decoder_ffn_dim",
    2**23: "vocab_size num_labels",
    2**11: "num_experts num_local_experts n_routed_experts",
}
_LIMIT_OF_FIELD = {name: limit for limit, names in _CONFIG_LIMITS.items() for name in names.split()}
# Dense siblings of a mixture of experts, and a few models' defaults, write zero here.
_MAY_BE_ZERO = {"num_experts", "num_local_experts", "n_routed_experts", "num_labels"}


def check_at_most(what: str, value: int, limit: int) -> None:
    if value > limit:
        raise InputError(f"{what} is {value:,}, past memfit's limit of {limit:,}.")


def check_config(fields: Mapping[str, Any]) -> None:
    """Refuse sizes that are past the limits, or not positive, at any depth of a model's config."""
    for name, value in fields.items():
        leaf = str(name).rpartition(".")[2]
        if isinstance(value, Mapping):
            check_config(value)
        elif leaf in _LIMIT_OF_FIELD and isinstance(value, int):
            check_at_most(f"The config's {name}", value, _LIMIT_OF_FIELD[leaf])
            if value < (0 if leaf in _MAY_BE_ZERO else 1):
                raise InputError(f"The config's {name} is {value}; it must be above zero.")


def check_tokens(job: Job, recipe: Recipe) -> None:
    check_at_most("--grad-accum", recipe.grad_accum, MAX_GRAD_ACCUM)
    check_at_most("--devices", recipe.devices, MAX_DEVICES)
    if recipe.mesh.pipeline > 1:
        check_at_most("The length of the pipeline", recipe.mesh.pipeline, MAX_PIPELINE_DEVICES)
        check_at_most("A pipeline's --grad-accum", recipe.grad_accum, MAX_PIPELINE_MICRO_BATCHES)
    check_at_most("--image-size", job.image_size or 0, MAX_IMAGE_SIZE)
    length = max(job.seq or 1, job.target_seq or 1)
    check_at_most("Batch size times sequence length", recipe.batch * length, MAX_TOKENS)
    if job.eval_batch is not None:
        check_at_most(
            "--eval-batch times beams and sequence length", job.eval_batch * (job.eval_beams or 1) * length, MAX_TOKENS
        )
        check_at_most("The number of evaluation batches", (job.eval_examples or 0) // job.eval_batch, MAX_EVAL_BATCHES)
        check_at_most("--eval-generate", job.eval_generate or 0, MAX_GENERATED_TOKENS)


# c10/core/impl/alloc_cpu.cpp, strerror, C++, the dynamic loader, and a thread's stack.
_REFUSED = re.compile(
    "can't allocate memory|Cannot allocate memory|std::bad_alloc|failed to map segment|can't start new thread"
)


def limit_bytes(flag: str) -> int | None:
    """`flag` is ulimit's: `-v` or `-d`. Only Linux enforces them on mapped memory."""
    if sys.platform != "linux":
        return None
    import resource  # Windows has none.

    soft, _ = resource.getrlimit({"-v": resource.RLIMIT_AS, "-d": resource.RLIMIT_DATA}[flag])
    return None if soft == resource.RLIM_INFINITY else soft


def limit_advice() -> str:
    """A sentence that starts with a space, or nothing if there is no limit."""
    limits = [f"`ulimit {flag}` to {format_bytes(size)}" for flag in ("-v", "-d") if (size := limit_bytes(flag))]
    return f" Its memory is limited by {' and by '.join(limits)}. Raise that, or run memfit elsewhere." * bool(limits)


def host_memory_error(error: BaseException | None) -> MemfitError | None:
    """What to say instead, if an error or one that caused it is this machine's refusal of memory."""
    while error is not None:
        is_refusal = isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM
        if is_refusal or (isinstance(error, (RuntimeError, ImportError, OSError)) and _REFUSED.search(str(error))):
            return MemfitError(
                f"This machine refused memory to memfit's process, which says nothing of whether the job fits the "
                f"GPU. {summarise(error)}{limit_advice() or ' Free some RAM, or run memfit elsewhere.'}"
            )
        error = error.__cause__
    return None
