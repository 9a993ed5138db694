"""Put the reference together, with the two tables that no dataclass holds."""

from memfit.cli import output
from memfit.cli.reference.command_line import command_sections
from memfit.cli.reference.markdown import code, table
from memfit.cli.reference.python_api import api_sections
from memfit.core.allocator_settings import SETTINGS_VARIABLES

_STATUSES = {
    output.DONE: "Done. Of a list of sizes, at least one fits.",
    output.NOTHING_FITS: "Nothing fits: no size, recipe or fix. `train` gives it for a job that it will not start.",
    output.FAILED: "Bad input, a failure, or output that nothing was left to read.",
    output.NOT_SURE: "The best verdict is `tight` or `unknown`. `train` starts a tight job, but no unknown one.",
    output.INTERRUPTED: "Interrupted. `train` gives it whenever it stops before its last step.",
}
_VARIABLES = {
    ("MEMFIT_CACHE",): "The folder for calibrations and tokenized data. `memfit` in `XDG_CACHE_HOME` when unset.",
    ("XDG_CACHE_HOME",): "`~/.cache` when unset.",
    ("HF_HOME", "HF_TOKEN", "HF_HUB_OFFLINE"): "Read by the hub's client, as are its other variables.",
    SETTINGS_VARIABLES: (
        "The allocator's settings, for a script and for `train`; the first that is set counts. "
        "For a model, `estimate`, `plan` and `measure` take them only from --alloc-conf."
    ),
    ("CUDA_VISIBLE_DEVICES",): "The real cards to run on. In a script's own command, how many simulated ones it sees.",
    ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "LOCAL_RANK", "LOCAL_WORLD_SIZE"): (
        "Set by a launcher such as torchrun. With the first three, `train` is one of its ranks and starts no others."
    ),
    ("OMP_NUM_THREADS",): (
        "Threads for each process. When unset, ranks share the cores out. A CPU's calibration holds for one number."
    ),
    ("GLIBC_TUNABLES", "MALLOC_*"): "If one is set, training on the CPU does not tune glibc's malloc.",
    ("PJRT_DEVICE",): "The runtime behind --device xla: `TPU`, or `CPU`.",
    ("NO_COLOR", "TERM", "COLUMNS"): "Colour, escape codes and the width of reports.",
}


def reference() -> str:
    sections = [
        "# Reference",
        "`make reference` writes this page from the source. Edit the help or the docstring, not the page.",
        "[Commands](#commands), [shared flags](#shared-flags), [exit status](#exit-status), "
        "[environment variables](#environment-variables), and Python's [functions](#python-functions), "
        "[classes](#python-classes) and [errors](#python-errors).",
        *command_sections(),
        "## Exit status",
        table(("status", "meaning"), ((str(status), meaning) for status, meaning in _STATUSES.items())),
        "## Environment variables",
        table(("variable", "meaning"), ((", ".join(map(code, names)), text) for names, text in _VARIABLES.items())),
        *api_sections(),
    ]
    return "\n\n".join(sections) + "\n"
