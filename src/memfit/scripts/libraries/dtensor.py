"""Tensor and context parallelism on DTensor run as they are. This checks the mesh, and notes its layout and roles."""

import math
import weakref
from typing import Any

import torch
import torch.distributed as dist

from memfit.core.errors import SimulationError
from memfit.core.patches import answering, replacing
from memfit.scripts.libraries import Script
from memfit.scripts.libraries.deepspeed import ConfigError
from memfit.simulator.imports import patch
from memfit.simulator.state import Simulation
from memfit.simulator.storage import is_known

_TENSOR = "torch.distributed.tensor"
_FEW_RANKS = 8
_HEAD_SIZES = "head_dim", "head_size", "attention_head_size"
_HEADS_OF_LAYER = dict.fromkeys(("q_proj", "wq", "query"), "attention")
_HEADS_OF_LAYER |= dict.fromkeys(("k_proj", "wk", "key"), "key-value")


def install(script: Script) -> None:
    if not dist.is_available():
        return
    _check_meshes(script.simulation)
    _follow_tensor_parallelism(script.simulation)
    _follow_sharding(script.simulation)
    _follow_ring_attention(script.simulation)


def _check_meshes(simulation: Simulation) -> None:
    @patch("torch.distributed.device_mesh:DeviceMesh._setup_world_group_and_device")
    def choose_gpu(original: Any, mesh: Any) -> Any:
        """A mesh selects the rank's GPU unless CUDA has started, and the shim always says that it has."""
        has_started = simulation.allocations_before_set_device is not None or bool(simulation.recorder.allocations)
        with replacing(torch.cuda, is_initialized=answering(has_started)):
            return original(mesh)

    @patch("torch.distributed.device_mesh:init_device_mesh", "torch.distributed:init_device_mesh")
    def make_mesh(original: Any, device_type: str, mesh_shape: Any, **options: Any) -> Any:
        """PyTorch takes a mesh that leaves ranks out, and only those ranks fail."""
        if not dist.is_initialized():
            dist.init_process_group()
        size, ranks = math.prod(mesh_shape), dist.get_world_size()
        if size < 1 or ranks % size:
            names = options.get("mesh_dim_names") or [""] * len(mesh_shape)
            shape = " x ".join(f"{count} {name}".strip() for count, name in zip(mesh_shape, names, strict=False))
            raise ConfigError(
                f"The script's mesh of {shape} takes {size} GPUs, which does not divide the {ranks} ranks."
            )
        return original(device_type, mesh_shape, **options)


def _follow_tensor_parallelism(simulation: Simulation) -> None:
    ranks_by_layer: weakref.WeakKeyDictionary[torch.nn.Module, int] = weakref.WeakKeyDictionary()

    @patch(f"{_TENSOR}.parallel.style:ColwiseParallel._apply")
    def split_columns(original: Any, style: Any, layer: Any, mesh: Any) -> Any:
        if mesh.size() > 1:
            simulation.layout["tensor_parallel"] = mesh.size()
            if style.output_layouts[0].is_shard():
                ranks_by_layer[layer] = mesh.size()
        return original(style, layer, mesh)

    @patch(f"{_TENSOR}.parallel.api:parallelize_module")
    def parallelize(original: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(module, *args, **kwargs)
        for parent in module.modules():
            head_size = next((size for name in _HEAD_SIZES if type(size := getattr(parent, name, None)) is int), 0)
            for name, layer in parent.named_children():
                if head_size and name in _HEADS_OF_LAYER and layer in ranks_by_layer:
                    _require_whole_heads(len(layer.weight) // head_size, _HEADS_OF_LAYER[name], ranks_by_layer[layer])
        return result

    @patch("transformers.modeling_utils:PreTrainedModel.maybe_distribute_model")
    def distribute(original: Any, cls: type, model: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
        if (getattr(config, "pp_size", None) or 1) > 1:
            raise SimulationError(
                "memfit cannot simulate DistributedConfig(pp_size=...), whose stages send no gradients back. "
                "It does follow torch.distributed.pipelining."
            )
        if (ranks := getattr(config, "tp_size", None) or 1) > 1 and config.tp_plan != {}:
            simulation.layout["tensor_parallel"] = ranks
            plan = (model.tp_plan or {}) | (config.tp_plan if isinstance(config.tp_plan, dict) else {})
            styles = {name.rpartition(".")[2]: style for name, style in plan.items()}
            text = model.config.get_text_config()
            for layer, field in (("q_proj", "num_attention_heads"), ("k_proj", "num_key_value_heads")):
                if styles.get(layer) == "colwise" and type(heads := getattr(text, field, None)) is int:
                    _require_whole_heads(heads, _HEADS_OF_LAYER[layer], ranks)
        return original(cls, model, config, *args, **kwargs)


def _require_whole_heads(heads: int, kind: str, ranks: int) -> None:
    if heads % ranks:
        raise ConfigError(f"Tensor parallelism over {ranks} GPUs does not divide the model's {heads} {kind} heads.")


def _follow_sharding(simulation: Simulation) -> None:
    @patch("torch.distributed.fsdp._fully_shard._fsdp_common:FSDPMeshInfo.__post_init__")
    def note_shards(original: Any, info: Any) -> None:
        original(info)
        # Experts may be sharded over fewer ranks than the rest.
        simulation.layout["shard_group"] = max(info.shard_mesh_size, simulation.layout.get("shard_group") or 1)

    @patch(f"{_TENSOR}.placement_types:Shard._split_tensor")
    def split(original: Any, shard: Any, tensor: torch.Tensor, num_chunks: int, **options: Any) -> Any:
        """Loading cuts each weight for every rank. Equal views of unknown values are alike, so one serves."""
        is_plain = num_chunks > _FEW_RANKS and type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.is_cuda
        if not is_plain or shard.dim or len(tensor) % num_chunks or not tensor.is_contiguous() or is_known(tensor):
            return original(shard, tensor, num_chunks, **options)
        pieces, paddings = original(shard, tensor[: len(tensor) // num_chunks], 1, **options)
        return pieces * num_chunks, paddings * num_chunks


def _follow_ring_attention(simulation: Simulation) -> None:
    @patch(f"{_TENSOR}.experimental._context_parallel._attention:_templated_ring_attention")
    def attend(original: Any, group: Any, *args: Any, **kwargs: Any) -> Any:
        """Under a causal mask the first rank attends to the fewest of the others' keys, and the last to the most."""
        simulation.layout["context_parallel"] = group.size()
        if kwargs.get("is_causal"):
            group.peers.note_role(group.size() - 1, "it attends to the most keys")
        return original(group, *args, **kwargs)
