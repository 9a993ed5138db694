"""`memfit devices` and `memfit models`."""

from collections.abc import Iterator

from memfit.cli.command import Command
from memfit.cli.output import answer
from memfit.core.catalogue import devices
from memfit.core.device import Device
from memfit.core.units import MIB, format_bytes
from memfit.models.sources import presets
from memfit.reports.view import Block, Notes, Table

_DEVICES_LEGEND = (
    "memory is the total that PyTorch sees. context is what a process holds outside PyTorch's allocator.",
    "~ marks an estimate. --sources gives the source of every figure.",
    "For any other GPU, give --memory 24GiB, with the nearest --device if there is one.",
)


def devices_command() -> Command:
    parser = Command("devices", _list_devices, "List the GPUs that --device knows.")
    parser.add("--sources", "", "Also give the source of every figure.")
    parser.add_common("--json")
    return parser


def _list_devices(sources: bool, json: bool) -> int:
    return answer(json, {"devices": devices()}, _devices_view(sources))


def _devices_view(with_sources: bool) -> Iterator[Block]:
    def row(device: Device) -> tuple[str, ...]:
        memory, context = ("~" * (figure in device.estimated_figures) for figure in ("memory", "context"))
        sizes = memory + format_bytes(device.memory_bytes), f"{context}{device.context_bytes // MIB:,} MiB"
        title = device.title.removeprefix("NVIDIA ").removeprefix("GeForce ")
        return device.name, title, *sizes, "{}.{}".format(*device.capability)

    yield Table("", ("name", "GPU", "memory>", "context>", "capability>"), [row(device) for device in devices()])
    yield Notes("", _DEVICES_LEGEND)
    for device in devices() if with_sources else ():
        yield Notes(device.name, (f"{figure}: {text}" for figure, text in device.sources.items()))


def models_command() -> Command:
    parser = Command("models", _list_models, "List the built-in presets, which work offline.")
    parser.add_common("--json")
    return parser


def _list_models(json: bool) -> int:
    models = list(presets().values())
    rows = [(m.name, next(iter(m.hub_ids), "(trained from scratch)"), f"{m.parameters / 1e6:,.0f} M") for m in models]
    legend = Notes("", ["Presets work offline. Any other Hub id works too, as does a folder with a config.json."])
    return answer(json, {"models": models}, [Table("", ("preset", "describes", "parameters>"), rows), legend])
