"""DeepSpeed in a script: its steps, its host RAM, loading under ZeRO-3, and what is wrong with a config."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from memfit.core.errors import InputError, MemfitError, summarise
from memfit.core.forecast import Finding
from memfit.core.patches import refusing
from memfit.scripts.libraries import Script
from memfit.scripts.libraries.trackers import note_skipped_trackers
from memfit.simulator import host_ops
from memfit.simulator.deepspeed import CONFIG, ENGINE, refuse_unsupported, setting
from memfit.simulator.imports import patch

_TRAINER_CONFIG = "transformers.integrations.deepspeed:HfTrainerDeepSpeedConfig"
_BATCH_KEYS = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
_MONITORS = "tensorboard", "wandb", "csv_monitor", "comet"
_NO_PREFETCH = "prefetch-not-reached"
_OWN_LAUNCH = "The script calls DeepSpeed's launcher, which would start other processes. Give its command after `--`."


class ConfigError(InputError):
    """DeepSpeed would refuse it too, so it is reported as it is, with no traceback."""


def install(script: Script) -> None:
    _follow_engine(script)
    _count_host_memory(script)
    _complete_checkpoints(script)
    _check_configs()
    patch("deepspeed.launcher.runner:main")(refusing(_OWN_LAUNCH))

    @patch("deepspeed.monitor.config:get_monitor_config")
    def choose_no_monitors(original: Any, config: Mapping[str, Any]) -> Any:
        note_skipped_trackers([name for name in _MONITORS if setting(config, f"{name}.enabled")], script)
        return original({})


def _follow_engine(script: Script) -> None:
    simulation, watcher = script.simulation, script.watcher

    @contextmanager
    def unlisted_guesses() -> Iterator[None]:
        """It reads norms and copies shards to the host at a dozen places, and only an overflow depends on them."""
        before, last_guess = set(simulation.assumptions), simulation.last_guess
        yield
        for text in simulation.assumptions.keys() - before:
            if text.startswith(("A value read at", "The values tested at", "The values copied to the host at")):
                del simulation.assumptions[text]
        simulation.last_guess = last_guess

    @patch(f"{ENGINE}.__init__")
    def make(original: Any, engine: Any, *args: Any, **kwargs: Any) -> None:
        with unlisted_guesses():
            original(engine, *args, **kwargs)
        if engine.basic_optimizer is None:  # A reference model or a teacher.
            return
        watcher.optimizers.copied.update(id(weight) for weight in engine.module.parameters() if weight.requires_grad)
        degrees = {"tensor_parallel": engine.autotp_size(), "context_parallel": engine.sequence_parallel_size}
        simulation.layout.update({name: degree for name, degree in degrees.items() if degree > 1})
        if stage := int(engine.zero_optimization_stage()):
            parts = {
                "optimizer": engine.zero_offload_optimizer(),
                "parameters": stage == 3 and engine.zero_offload_param(),
            }
            offload = tuple(name for name, part in parts.items() if part and part.device == "cpu")
            simulation.layout.update(parallel=f"zero{stage}", offload=offload)

    @patch(f"{ENGINE}._take_model_step")
    def take_step(original: Any, engine: Any, *args: Any, **kwargs: Any) -> None:
        simulation.findings.pop(_NO_PREFETCH, None)
        if engine.zero_optimization_stage() == 3 and not engine.micro_steps:
            simulation.find(_before_prefetching(engine))
        with watcher.whole_step(), unlisted_guesses():
            original(engine, *args, **kwargs)


def _before_prefetching(engine: Any) -> Finding:
    weights_bytes = sum(weight.ds_numel * weight.element_size() for weight in engine.module.parameters())
    elements = engine.zero_prefetch_bucket_size() + engine.zero_max_reuse_distance()
    size_bytes = min(weights_bytes, int(elements) * engine.get_data_types()[0].itemsize)
    text = (
        "ZeRO-3 fetches weights early and keeps them for reuse only from its second pass, which did not run. "
        "The margin has room for as many as its config allows."
    )
    return Finding(_NO_PREFETCH, text, "wider-margin", size_bytes)


def _count_host_memory(script: Script) -> None:
    host = script.simulation.host

    @patch("transformers.modeling_utils:_load_state_dict_into_zero3_model")
    def load(original: Any, model: Any, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        """The whole checkpoint is mapped at once, and a machine's ranks share its pages."""
        weights, size_bytes = dict(model.named_parameters(remove_duplicate=False)), 0
        for key, stored in checkpoint.items():
            if not isinstance(stored, torch.Tensor):  # It was outlined from the model, whose weights are empty.
                shape = getattr(weights.get(key), "ds_shape", stored.shape)
                checkpoint[key] = host.unmaterialised_like(torch.empty(shape, dtype=stored.dtype, device="meta"))
                size_bytes += host.stop_counting(checkpoint[key])
        size_bytes += host.held_bytes * _local_ranks()
        script.watcher.tracker.note_host("load", size_bytes, on_every_rank=False)
        return original(model, checkpoint, *args, **kwargs)

    @patch(f"{ENGINE}._zero3_consolidated_16bit_state_dict")
    def gather(original: Any, *args: Any, **kwargs: Any) -> Any:
        with host.on_first_rank():
            return original(*args, **kwargs)


def _complete_checkpoints(script: Script) -> None:
    """A script may load what it has saved, and only one rank has written its part."""

    @patch(f"{ENGINE}._configure_checkpointing")
    def choose_writers(original: Any, engine: Any) -> None:
        original(engine)
        engine.save_non_zero_checkpoint = True

    @patch(f"{ENGINE}._save_zero_checkpoint")
    def save_partition(original: Any, engine: Any, save_path: Any, tag: str) -> None:
        with script.saves.on_ranks(_local_ranks()):
            original(engine, save_path, tag)
        if script.simulation.rank:
            Path(save_path, "latest").write_text(tag)

    @patch(f"{ENGINE}._get_mp_rank_zero_checkpoint_names")
    def name_partitions(original: Any, engine: Any, *args: Any, **kwargs: Any) -> list[str]:
        """It requires every rank's file, and reads only its own."""
        names = original(engine, *args, **kwargs)
        own = names[torch.distributed.get_rank(engine.optimizer.dp_process_group) % len(names)]
        return [name if Path(name).exists() else own for name in names]


def _local_ranks() -> int:
    return min(torch.distributed.get_world_size(), torch.cuda.device_count())


def _check_configs() -> None:
    @patch("deepspeed.runtime.tensor_parallel.init_utils:load_ds_config")
    def read(original: Any, config: Any) -> Any:
        with _reading(config):
            refuse_unsupported(settings := original(config))
            return settings

    @patch("accelerate.utils.deepspeed:HfDeepSpeedConfig.__init__")
    def read_for_accelerate(original: Any, reader: Any, config_file_or_dict: Any) -> None:
        with _reading(config_file_or_dict):
            original(reader, config_file_or_dict)
        refuse_unsupported(reader.config)

    @patch(f"{CONFIG}.__init__")
    def make(original: Any, parsed: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        host_ops.install()  # Even without offload, ZeRO moves all of its weights through the host.
        with _reading(config):
            original(parsed, config, *args, **kwargs)
        refuse_unsupported(parsed._param_dict)

    @patch(f"{CONFIG}._configure_train_batch_size")
    def check_batch(original: Any, parsed: Any) -> None:
        given = {key: value for key in _BATCH_KEYS if (value := getattr(parsed, key)) is not None}
        try:
            original(parsed)
        except (AssertionError, ArithmeticError, TypeError):
            raise ConfigError(_batch_problem(given, int(parsed.world_size))) from None

    @patch(f"{_TRAINER_CONFIG}.trainer_config_process")
    def compare(original: Any, config: Any, args: Any, *more: Any, **kwargs: Any) -> None:
        """transformers would wait until the model and the data are loaded."""
        original(config, args, *more, **kwargs)
        _require_agreement(config, args)

    @patch(f"{_TRAINER_CONFIG}.trainer_config_finalize")
    def compare_schedule(original: Any, config: Any, args: Any, *more: Any, **kwargs: Any) -> None:
        try:
            original(config, args, *more, **kwargs)
        finally:
            _require_agreement(config, args)


@contextmanager
def _reading(config: Any) -> Iterator[None]:
    try:
        yield
    except MemfitError:
        raise
    except Exception as error:
        is_path = isinstance(config, (str, os.PathLike)) and not str(config).startswith("{")
        if is_path and not os.path.exists(config):  # noqa: PTH110 (Path raises on a long name)
            raise ConfigError(f"There is no DeepSpeed config {str(config)[:200]!r} in {Path.cwd()}.") from None
        name = f"The DeepSpeed config {config}" if is_path else "The DeepSpeed config"
        problem = "its library reads no byte order mark, so save it without one" if "BOM" in str(error) else ""
        raise ConfigError(f"{name} is not valid: {problem or _problem(error).rstrip('.')}.") from None


def _problem(error: Any) -> str:
    if type(error).__name__ == "ValidationError":  # pydantic's
        wrong = ((".".join(map(str, each["loc"])), each) for each in error.errors())
        return "; ".join(f"{key} is {each['input']!r} ({each['msg']})" if key else each["msg"] for key, each in wrong)
    return summarise(error).partition(": ")[2] or type(error).__name__


def _batch_problem(given: dict[str, Any], gpus: int) -> str:
    total, *factors = _BATCH_KEYS
    for key, value in given.items():
        if value == "auto":
            return f'The DeepSpeed config has {key} "auto", which only Trainer and Accelerate fill in: give a number.'
        if not isinstance(value, (int, float)) or value <= 0:
            return f"The DeepSpeed config has {key} {value!r}, and it must be a number above 0."
    if total not in given:
        return f"The DeepSpeed config needs {total} or {factors[0]}, and has neither."
    product = gpus * given.get(factors[0], 1) * given.get(factors[1], 1)
    terms = " x ".join([*(f"{key} {given[key]}" for key in factors if key in given), _gpus(gpus)])
    relation = "equal to" if len(given) == len(_BATCH_KEYS) else "a multiple of"
    return f"The DeepSpeed config has {total} {given[total]}, which is not {relation} {terms} = {product}."


def _require_agreement(config: Any, args: Any) -> None:
    """transformers/integrations/deepspeed.py, `fill_match`, lists what differs."""
    batch = (
        f"per_device_train_batch_size {args.per_device_train_batch_size} x gradient_accumulation_steps "
        f"{args.gradient_accumulation_steps} x {_gpus(args.world_size)}"
    )
    problems = []
    for line in dict.fromkeys(config.mismatches):
        line = line.replace("train_batch_size (calculated)", batch).replace(" (calculated)", "")
        line = re.sub(r"\|\w+_full_eval", "", line)
        problems.append(re.sub(r"- ds (\S+)=(.*) vs hf (.*)=(.*)", r"\1 \2 where Trainer has \3 = \4", line))
    if problems:
        raise ConfigError(f'The DeepSpeed config has {", and ".join(problems)}: make them agree, or write "auto".')


def _gpus(count: int) -> str:
    return f"{count} GPU{'s' * (count > 1)}"
