"""Llama 3 as torchtitan's commit 9dec370 trains it. Its argument is the run's options, as JSON."""

import contextlib
import itertools
import json
import os
import sys
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed._symmetric_memory import enable_symm_mem_for_group
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard, parallel
from torch.distributed.tensor.experimental import context_parallel
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

JOB = json.loads(sys.argv[1])
CONFIG = json.loads(Path(JOB["model"], "config.json").read_text())
WIDTH, INNER, LAYERS = CONFIG["hidden_size"], CONFIG["intermediate_size"], CONFIG["num_hidden_layers"]
HEADS, KV_HEADS, VOCAB = CONFIG["num_attention_heads"], CONFIG["num_key_value_heads"], CONFIG["vocab_size"]
SEQ, HEAD_WIDTH = JOB["seq"], WIDTH // HEADS


def linear(inputs: int, outputs: int) -> nn.Module:
    return nn.Linear(inputs, outputs, bias=False)


class Norm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).type_as(x) * self.weight


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.q, self.k, self.v = (linear(WIDTH, heads * HEAD_WIDTH) for heads in (HEADS, KV_HEADS, KV_HEADS))
        self.out = linear(WIDTH, WIDTH)

    def forward(self, x: Tensor, turns: Tensor) -> Tensor:
        q, k, v = [each(x).unflatten(-1, (-1, HEAD_WIDTH)) for each in (self.q, self.k, self.v)]
        pairs = [torch.view_as_complex(each.float().unflatten(-1, (-1, 2))) for each in (q, k)]
        q, k = [torch.view_as_real(each * turns).flatten(3).type_as(x) for each in pairs]
        k, v = [each.unsqueeze(3).expand(-1, -1, -1, HEADS // KV_HEADS, -1).flatten(2, 3) for each in (k, v)]
        mixed = F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gate, self.up, self.down = linear(WIDTH, INNER), linear(WIDTH, INNER), linear(INNER, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention, self.mlp, self.first, self.second = Attention(), MLP(), Norm(WIDTH), Norm(WIDTH)

    def forward(self, x: Tensor, turns: Tensor) -> Tensor:
        x = x + self.attention(self.first(x), turns)
        return x + self.mlp(self.second(x))


class Model(nn.Module):
    def __init__(self, blocks: list[nn.Module]) -> None:
        super().__init__()
        self.tokens, self.blocks = nn.Embedding(VOCAB, WIDTH), nn.ModuleList(blocks)
        self.norm, self.head = Norm(WIDTH), linear(WIDTH, VOCAB)
        self.register_buffer("turns", torch.empty(SEQ, 1, HEAD_WIDTH // 2, dtype=torch.complex64))

    def forward(self, ids: Tensor) -> Tensor:
        x = self.tokens(ids)
        for block in self.blocks:
            x = block(x, self.turns)
        return self.head(self.norm(x))


def saving_attention_and_every_other_matmul() -> Any:
    matmuls = {False: itertools.count(1), True: itertools.count(1)}

    def policy(context: Any, op: Any, *_: Any, **__: Any) -> CheckpointPolicy:
        saves = op is torch.ops.aten._scaled_dot_product_flash_attention.default
        saves |= op is torch.ops.aten.mm.default and next(matmuls[context.is_recompute]) % 2 == 1
        return CheckpointPolicy.MUST_SAVE if saves else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


def split_matmuls(model: Model, mesh: Any) -> None:
    """With sequence and loss parallelism. Only rows with float8 have it."""
    from torchao.float8 import float8_tensor_parallel as float8

    by_token, gathering = Shard(1), float8.PrepareFloat8ModuleInput
    ends = {
        "tokens": parallel.RowwiseParallel(input_layouts=Replicate(), output_layouts=by_token),
        "norm": parallel.SequenceParallel(),
        "head": parallel.ColwiseParallel(input_layouts=by_token, output_layouts=Shard(-1), use_local_output=False),
    }
    parallel.parallelize_module(model, mesh, ends)
    for block in model.blocks:
        plan = {name: parallel.SequenceParallel() for name in ("first", "second")}
        plan["attention"] = gathering(input_layouts=(by_token, None), desired_input_layouts=(Replicate(), None))
        plan["mlp"] = gathering(input_layouts=by_token, desired_input_layouts=Replicate())
        plan |= {name: float8.Float8ColwiseParallel() for name in ("attention.[qkv]", "mlp.gate", "mlp.up")}
        plan |= {name: float8.Float8RowwiseParallel(output_layouts=by_token) for name in ("attention.out", "mlp.down")}
        parallel.parallelize_module(block, mesh, plan)


def build(mesh: Any) -> Model:
    with torch.device("meta"):
        model = Model([Block() for _ in range(LAYERS)])
    if JOB["float8"]:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        convert_to_float8_training(model.blocks, config=Float8LinearConfig(enable_fsdp_float8_all_gather=True))
    if JOB["tensor"] > 1:
        split_matmuls(model, mesh["tensor"])
    by_op = {"context_fn": saving_attention_and_every_other_matmul} if JOB["checkpointing"] == "selective" else {}
    options = {"mesh": mesh["shard", "context"]._flatten()}
    options["mp_policy"] = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
    for number, block in enumerate(model.blocks):
        block = checkpoint_wrapper(block, preserve_rng_state=False, **by_op)
        model.blocks[number] = torch.compile(block, fullgraph=True) if JOB["compiles"] else block
        fully_shard(model.blocks[number], reshard_after_forward=number < LAYERS - 1, **options)
    fully_shard(model, reshard_after_forward=False, **options)  # That torch never resharded the root.
    return model.to_empty(device="cuda")


def main() -> None:
    torch.backends.cuda.enable_cudnn_sdp(False)  # The torch of that day chose flash attention on an H100.
    sizes = int(os.environ["WORLD_SIZE"]) // (JOB["context"] * JOB["tensor"]), JOB["context"], JOB["tensor"]
    mesh = init_device_mesh("cuda", sizes, mesh_dim_names=("shard", "context", "tensor"))
    if JOB["async_tensor"]:
        torch._inductor.config._micro_pipeline_tp = True
        enable_symm_mem_for_group(mesh["tensor"].get_group().group_name)
    model = build(mesh)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    for _ in range(100):
        ids, targets = (torch.randint(VOCAB, (JOB["batch"], SEQ)).cuda() for _ in range(2))
        optimizer.zero_grad()
        with contextlib.ExitStack() as stack:
            if JOB["tensor"] > 1:
                stack.enter_context(parallel.loss_parallel())
            if JOB["context"] > 1:
                buffers = {"buffers": [ids, targets, model.turns], "buffer_seq_dims": [1, 1, 0]}
                stack.enter_context(context_parallel(mesh["context"], no_restore_buffers={ids, targets}, **buffers))
            logits = model(ids)
            loss = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())
            del logits
            loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()


if __name__ == "__main__":
    os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
    main()
