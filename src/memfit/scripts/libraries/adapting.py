"""The list of libraries that need adapting."""

from memfit.scripts.guards.files import FileGuard
from memfit.scripts.libraries import (
    bitsandbytes,
    diffusers,
    flash_attn,
    generation,
    hub,
    lightning,
    peft,
    pretrained,
    saved,
    trainer,
    trl,
    unsupported,
    weight_files,
)
from memfit.scripts.watching.watcher import Watcher


def install(watcher: Watcher, guard: FileGuard) -> None:
    unsupported.install()
    hub.install(watcher.simulation, guard)
    pretrained.install(watcher.simulation)
    diffusers.install(watcher.simulation)
    weight_files.install(watcher.simulation, guard)
    saved.install(watcher.simulation, guard)
    peft.install(watcher.simulation)
    flash_attn.install(watcher.simulation)
    generation.install(watcher.simulation)
    trl.install(watcher.simulation)
    trainer.install(watcher.pacer, guard)
    lightning.install(watcher, guard)
    bitsandbytes.install(watcher.simulation)
