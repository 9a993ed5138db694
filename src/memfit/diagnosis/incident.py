"""An Incident: all that a log tells of one failure, before anything is concluded from it.

Besides the message and its traceback, that is the Trainer's settings, how far the run got, and whether memory grew.
"""

import re
import traceback
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from memfit.core.diagnosis import Stage
from memfit.core.job import DEEPSPEED_OFFLOADS
from memfit.core.trainer_options import OPTIMIZERS
from memfit.diagnosis.logs import clean_lines, outputs_and_code, pieces_of
from memfit.diagnosis.messages import Figures, Wording, best_message, scan, with_backend, wordings
from memfit.diagnosis.stacks import Frame, frames_around, phase_of, traits_of

_IS = r"""["']?(?: {0,30}[=:] {0,3}| {1,3}| \.{1,40} )["']?"""  # DeepSpeed prints a row of dots.
_COUNT = r"(\d{1,3}(?:,\d{3}){1,4}|\d{1,12})(?![\d.])"
# Later names win: the banner is what the Trainer did, after any search for a batch.
_COUNTS = {
    "batch": "per_(?:device|gpu)_train_batch_size|train_micro_batch_size_per_gpu|Instantaneous batch size per device",
    "grad_accum": "gradient_accumulation_steps|Gradient Accumulation steps",
    "global_batch": r"Total train batch size \(w\. parallel, distributed & accumulation\)",
    "trainable_parameters": "trainable params|Number of trainable parameters",
    "eval_batch": r"per_device_eval_batch_size|Running Evaluation(?s:.{1,300}?)Batch size",
    "max_seq": "max_seq_len(?:gth)?|max_source_length|max_input_length|block_size|cutoff_len|sequence_len",
    "target_seq": "max_target_length|max_output_length",
    "lora": "lora_r(?:ank)?",
}
_SWITCHES: dict[str, dict[str, Any]] = {
    "fp16": {"precision": "amp-fp16"},
    "bf16": {"precision": "amp-bf16"},
    "gradient_checkpointing": {"checkpointing": True},
    "load_in_4bit": {"quantize": "nf4", "adapters": True},
    "load_in_8bit": {"quantize": "int8", "adapters": True},
    "use_liger(?:_kernel)?": {"kernels": "liger"},
    "torch_compile": {"compile": True},
}
_ANNOUNCED = {
    "Applying Liger kernels to model": {"kernels": "liger"},
    # Not in a comment, nor in the backquotes of a library's advice.
    rf"^[^`#\n]{{0,2000}}?attn_implementation{_IS}flash_attention_2": {"attention": "flash-attn"},
}
_ZERO_STAGE = re.compile(
    rf"(?:\bzero_(?:optimization_)?stage{_IS}|ZeRO stage |zero_optimization\W{{1,40}}[^{{}}]{{0,400}}?\bstage{_IS})"
    r"([0-3])\b"
)
_OLD_AMP = re.compile(r"Using (?:cuda_)?amp (?:fp16|half precision) backend")
_EXPANDABLE = re.compile(
    r"(?<!setting\s)PYTORCH_\w{0,5}ALLOC_CONF\W{1,5}[\w:,.]{0,80}?expandable_segments:True(?!\sto\b)"
)
_BAR = re.compile(r"(?:(?<![\d.])(?=[\d/]{3,19} \[\d)|\]\[ {0,8})(\d{1,9})/(\d{1,9})")  # tqdm's, or Epoch: [2][80/500]
_STEP = re.compile(r"\b(?:step|iter(?:ation)?|batch)\b\W{1,4}(\d{1,9})\b", re.IGNORECASE)
_EPOCH = re.compile(r"\bepoch\W{1,4}(\d{1,5}(?:\.\d{1,4})?)", re.IGNORECASE)
_LOADING = re.compile(r"Loading (?:checkpoint shards|weights|safetensors)")
_LOAD_FAILED = re.compile(
    r"(?:model|weights) failed to load|(?:failed to load|error (?:while )?loading) (?:the )?(?:model|weights)"
    r"|loading [\w ]{0,30}model: \w{0,40}error"
    r"|(?:node type|when executing)\W{1,5}\w{0,30}(?:unet|checkpoint|model|clip|vae)loader",  # ComfyUI
    re.IGNORECASE,
)
_EVALUATING = re.compile(r"Running (?:Evaluation|Prediction)|^(?:Evaluat|Validat|Predict|Testing)\w*\b.{0,60}%")
_OTHER_BAR = re.compile(r"Map|Download|Fetching|Generating|Loading|Filter|[Tt]okeniz|Resolving")
_MEMORY = re.compile(r"(?:mem(?:ory)?|allocated|vram|gpu)[a-z_ ()]{0,20}[:= ] {0,3}(\d{2,12}(?:\.\d+)?|\d\.\d+)", re.I)
_LONGEST_LINE = 400
_MIN_READINGS, _MIN_RISE, _MIN_RISING_SHARE = 4, 1.1, 0.8
_MOST_FRAMES = 400
_LINES_AROUND = 8
_BAD_INDEX = "srcIndex < srcSelectDimSize", "device-side assert triggered", "t < n_classes", "index out of bounds"


@dataclass(frozen=True)
class Progress:
    phase: Stage = "unknown"
    steps: int | None = None
    """Training steps that were done. None where the log shows nothing of that."""
    epochs: float = 0
    readings: tuple[float, ...] = ()
    """A figure for memory that the run printed again and again, if it kept rising."""


@dataclass(frozen=True)
class Incident:
    wording: Wording
    figures: Figures
    frames: tuple[Frame, ...] = ()
    phase: Stage = "unknown"
    settings: dict[str, Any] = field(default_factory=dict)
    progress: Progress = field(default_factory=Progress)
    has_bad_index: bool = False
    lacks_expandable_segments: bool = False
    notes: tuple[str, ...] = ()
    rank: int = 0
    """That of the process which failed, where the log says."""


def read_log(pieces: Iterator[str]) -> Incident | None:
    outputs, code = outputs_and_code(pieces)
    excerpt = scan(outputs)
    lines = clean_lines(excerpt.text) if excerpt else []
    message = best_message(lines, wordings())
    if excerpt is None or message is None:
        return None
    texts = [line.text for line in lines]
    before, after = texts[: message.line_index + 1], texts[message.line_index + 1 :]
    frames = frames_around(lines, message.line_index)[-_MOST_FRAMES:]
    progress, phase = _progress_in(before), phase_of(frames)
    around = "\n".join(text[:2000] for text in [*before[-_LINES_AROUND:], *after[:_LINES_AROUND]])
    wording = with_backend(message.wording, around)
    if phase == "unknown":  # Programs that catch the error often say what failed, and drop the frames.
        phase = "load" if _LOAD_FAILED.search(around) else progress.phase
    # A short log is all in the excerpt, and its preamble would run on past the message.
    preamble = [] if excerpt.preamble[:200] == excerpt.text[:200] else clean_lines(excerpt.preamble)
    earlier = "\n".join([code, *(line.text for line in preamble), *before])
    settings = _settings_in(earlier) or _settings_in("\n".join(after))
    several = f"The log holds {excerpt.requests:,} failed requests. This explains the first whose message is complete."
    return Incident(
        wording=wording,
        figures=message.figures,
        frames=tuple(frames),
        phase=phase,
        settings=traits_of(frames) | settings,
        progress=progress,
        has_bad_index=any(mark in excerpt.text for mark in _BAD_INDEX),
        lacks_expandable_segments="expandable_segments not supported" in earlier,
        notes=tuple(filter(None, [wording.note, several * (excerpt.requests > 1)])),
        rank=int(rank[1]) if (rank := re.search(r"rank ?(\d+)", lines[message.line_index].speaker)) else 0,
    )


def read_exception(error: BaseException) -> Incident | None:
    lines = (line for each in reversed(chain_of(error)) for line in traceback.format_exception(each, chain=False))
    return read_log(pieces_of("".join(lines)))


def chain_of(error: BaseException) -> list[BaseException]:
    """The error and those that it was raised from, even those that `from None` hides."""
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and not any(link is each for each in chain):
        chain.append(link)
        link = link.__cause__ or link.__context__
    return chain


def libraries_in(settings: dict[str, Any]) -> dict[str, Any]:
    """Those of a run's settings that name a kernel library or the compiler."""
    names = "kernels", "compile", *["attention"] * (settings.get("attention") == "flash-attn")
    return {name: settings[name] for name in names if settings.get(name)}


def _settings_in(text: str) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for name, spellings in _COUNTS.items():
        counts = re.findall(rf"\b(?:{spellings}){_IS}{_COUNT}", text)
        if counts and (count := int(counts[-1].replace(",", ""))):
            settings[name] = count
    if _OLD_AMP.search(text):
        settings["autocast"] = True
    for name, implied in _SWITCHES.items():
        if re.search(rf"\b{name}{_IS}[Tt]rue\b|--{name}(?= --| \\|$)", text, re.MULTILINE):
            settings |= implied
    for pattern, implied in _ANNOUNCED.items():
        settings |= implied if re.search(pattern, text, re.MULTILINE) else {}
    for optim in re.findall(rf"\boptim{_IS}(?:<?OptimizerNames\.)?(\w{{1,40}})", text)[-1:]:
        optimizer, impl = OPTIMIZERS.get(optim.lower(), (None, None))
        impl = "foreach" if optimizer == "adamw" and impl is None else impl
        settings |= {name: value for name, value in (("optimizer", optimizer), ("optimizer_impl", impl)) if value}
    if _EXPANDABLE.search(text) and "expandable_segments not supported" not in text:
        settings["alloc_conf"] = "expandable_segments:True"
    devices, rest = divmod(settings.get("global_batch", 0), settings.get("batch", 1) * settings.get("grad_accum", 1))
    return (
        _zero_in(text) | settings | ({"devices": devices} if devices > 1 and not rest and "batch" in settings else {})
    )


def _zero_in(text: str) -> dict[str, Any]:
    """From the config that DeepSpeed prints, or the JSON or YAML that it was given."""
    if not (stages := _ZERO_STAGE.findall(text)):
        return {}
    settings: dict[str, Any] = {"parallel": f"zero{stages[-1]}" if int(stages[-1]) else "ddp"}
    on_host = rf"(?:_device|\W{{1,40}}(?:\w{{0,40}}Config\()?device){_IS}(?:<?OffloadDeviceEnum\.)?cpu"
    offloads = [name for name, key in DEEPSPEED_OFFLOADS.items() if re.search(key + on_host, text)]
    if offload := tuple(offloads[: {"0": 0, "3": 2}.get(stages[-1], "optimizer" in offloads)]):
        settings["offload"] = offload
    sizes = re.findall(rf"\b(?:dist_)?world_size{_IS}([1-9]\d{{0,3}})\b", text)
    return settings | ({"devices": int(sizes[-1])} if sizes else {})


def _progress_in(lines: Sequence[str]) -> Progress:
    phase: Stage = "unknown"
    steps, epochs = None, 0.0
    for line in (line[:_LONGEST_LINE] for line in lines):
        bar = _BAR.search(line) or (re.search(r"(\d{1,9})/(\d{1,9})", line) if _LOADING.search(line) else None)
        is_unfinished = bar is not None and bar[1] != bar[2]
        if _LOADING.search(line):
            phase = "load" if is_unfinished else "unknown"
        elif _EVALUATING.search(line):
            phase = "eval" if is_unfinished or not bar else "unknown"
        elif "Running training" in line:
            phase, steps, epochs = "unknown", 0, 0
        elif phase == "eval" and "eval_loss" not in line and (bar or not _STEP.search(line)):
            continue  # Trainer's bar for evaluation has no label.
        elif (count := _STEP.search(line) or bar) and not _OTHER_BAR.search(line):
            phase, steps = "unknown", int(count[1])
        elif "'loss'" in line or "eval_loss" in line:
            phase, steps = "unknown", max(steps or 0, 1)
        if epoch := _EPOCH.search(line):
            epochs = float(epoch[1])
    return Progress(phase, steps, epochs, max(_rising_series(lines), key=len, default=()))


def _rising_series(lines: Sequence[str]) -> Iterator[tuple[float, ...]]:
    """Only lines that count steps or epochs: memory rises from layer to layer, and while loading, with no leak."""
    series = defaultdict(list)
    for line in (line[:_LONGEST_LINE] for line in lines):
        if _STEP.search(line) or _EPOCH.search(line):
            for reading in _MEMORY.finditer(line):
                series[re.sub(r"[^a-z]", "", line[: reading.start(1)].lower())].append(float(reading[1]))
    for readings in series.values():
        later = readings[1:]  # The first step makes the optimizer's state.
        rises = sum(after > before for before, after in pairwise(later))
        is_steady = len(readings) >= _MIN_READINGS and rises >= _MIN_RISING_SHARE * (len(later) - 1)
        if is_steady and later[-1] >= _MIN_RISE * later[0]:
            yield tuple(readings)
