"""The hub serves no weights and no compiled kernels."""

import json
from fnmatch import fnmatch
from pathlib import PurePosixPath
from typing import Any

from memfit.core.errors import SimulationError
from memfit.core.patches import around
from memfit.scripts.guards.files import FileGuard
from memfit.scripts.imports import when_imported
from memfit.scripts.libraries import internals
from memfit.scripts.libraries.weight_files import HEADER_LENGTH, LARGE_FILE_BYTES
from memfit.simulator.state import Simulation

_WEIGHT_SUFFIXES = "bin ckpt gguf h5 mlmodel msgpack nemo onnx onnx_data ot pt pth safetensors tflite"
_WEIGHTS = [f"*.{suffix}" for suffix in _WEIGHT_SUFFIXES.split()]
_FIELDS = "dtype", "shape", "data_offsets"
_SWITCHED_OFF = (
    "Hub kernels are switched off. A real run may load them in place of some of the model's layers, and they "
    "usually keep less."
)


def install(simulation: Simulation, guard: FileGuard) -> None:
    when_imported(internals.SNAPSHOT_MODULE)(lambda module: _skip_weights(module, guard))
    when_imported("huggingface_hub.file_download")(lambda module: _fetch_headers_alone(module, simulation, guard))

    @when_imported("transformers.modeling_utils")
    def note_kernels(module: Any) -> None:
        @around(module.PreTrainedModel, "set_use_kernels")
        def use_none(original: Any, model: Any, use_kernels: Any, *args: Any, **kwargs: Any) -> None:
            if use_kernels or any(hasattr(layer, "kernel_layer_name") for layer in model.modules()):
                simulation.assume(_SWITCHED_OFF)
            original(model, False, *args, **kwargs)

    @when_imported("kernels")
    def refuse_kernels(module: Any) -> None:
        @around(module, "get_kernel", "get_local_kernel", "get_locked_kernel", "load_kernel")
        def load(_: Any, repo_id: Any = "", *__: Any, **___: Any) -> None:
            raise SimulationError(f"memfit cannot size the compiled hub kernel {repo_id}. Run without it.")

        @around(module, "kernelize")
        def replace_nothing(_: Any, model: Any, *__: Any, **___: Any) -> Any:
            simulation.assume(_SWITCHED_OFF)
            return model


def _skip_weights(module: Any, guard: FileGuard) -> None:
    @around(module, "snapshot_download")
    def download(original: Any, repo_id: str, **options: Any) -> Any:
        if options.get("repo_type") not in (None, "model"):
            return original(repo_id, **options)
        # transformers itself looks for a few small files this way.
        wanted = [] if options.get("local_files_only") else _listed(options.get("allow_patterns") or "*")
        if any(fnmatch(pattern, weight) or fnmatch(weight, pattern) for pattern in wanted for weight in _WEIGHTS):
            guard.withhold("downloading the weights of", repo_id)
        options["ignore_patterns"] = [*_listed(options.get("ignore_patterns") or []), *_WEIGHTS]
        if options.get("local_dir"):  # The real run might take a folder without weights for a finished download.
            options["local_dir"] = guard.divert(options["local_dir"])
        return original(repo_id, **options)


def _fetch_headers_alone(module: Any, simulation: Simulation, guard: FileGuard) -> None:
    """In place of a model's large safetensors file, a sparse one with its header."""

    @around(module, "hf_hub_download")
    def download(original: Any, repo_id: str, filename: str, **options: Any) -> Any:
        import huggingface_hub

        is_weights = filename.endswith(".safetensors") and options.get("repo_type") in (None, "model")
        if not is_weights or options.get("dry_run") or options.get("local_files_only"):
            return original(repo_id, filename, **options)
        name, revision = str(PurePosixPath(options.get("subfolder") or "", filename)), options.get("revision")
        is_cached = isinstance(module.try_to_load_from_cache(repo_id, name, options.get("cache_dir"), revision), str)
        if is_cached or huggingface_hub.is_offline_mode():
            return original(repo_id, filename, **options | {"local_files_only": True})
        hub = huggingface_hub.HfApi(options.get("endpoint"), options.get("token"))
        url = module.hf_hub_url(repo_id, name, revision=revision, endpoint=hub.endpoint)
        if (hub.get_hf_file_metadata(url=url).size or 0) < LARGE_FILE_BYTES:  # It may be data.
            return original(repo_id, filename, **options)
        guard.withhold("downloading the weights of", repo_id)
        simulation.guess(f"Only the header of {repo_id}'s {name} is fetched, so all its tensors read as zeros.")
        found = hub.parse_safetensors_file_metadata(repo_id, name, revision=revision)
        header = {key: {field: getattr(each, field) for field in _FIELDS} for key, each in found.tensors.items()}
        text = json.dumps(header | {"__metadata__": found.metadata}).encode()
        text += b" " * (-len(text) % HEADER_LENGTH.size)
        folder = options.get("local_dir")
        path = guard.divert(PurePosixPath(folder, name)) if folder else guard.scratch_folder(f"hub/{repo_id}") / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            file.write(HEADER_LENGTH.pack(len(text)) + text)
            file.truncate(file.tell() + max(each.data_offsets[1] for each in found.tensors.values()))
        return str(path)


def _listed(patterns: Any) -> list[str]:
    return [patterns] if isinstance(patterns, str) else list(patterns)
