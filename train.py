import random
import torch

random.seed(0)
torch.manual_seed(0)
"""A hand-written model and loop, in mixed precision, on random sequences of varied length.

memfit estimate --device t4 -- python examples/plain_loop.py
"""

import argparse

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

WORDS = 32_000


class Tagger(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(WORDS, width)
        layer = nn.TransformerEncoderLayer(width, nhead=8, dim_feedforward=4 * width, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)
        self.head = nn.Linear(width, WORDS)

    def forward(self, ids: Tensor) -> Tensor:
        logits = self.head(self.encoder(self.embedding(ids), src_key_padding_mask=ids == 0))
        return nn.functional.cross_entropy(logits.flatten(0, 1), ids.flatten(), ignore_index=0)


def pad(rows: list[Tensor]) -> Tensor:
    return nn.utils.rnn.pad_sequence(rows, batch_first=True)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--width", type=int, default=768)
    parser.add_argument("--layers", type=int, default=12)
    options = parser.parse_args()

    lengths = torch.empty(5000).log_normal_(5, 0.6).clamp(8, 1024).long()
    rows = [torch.randint(1, WORDS, (length,)) for length in lengths.tolist()]
    training = DataLoader(rows[:4500], batch_size=8, shuffle=True, collate_fn=pad, pin_memory=True)
    validation = DataLoader(rows[4500:], batch_size=16, collate_fn=pad)

    model = Tagger(options.width, options.layers).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    scaler = torch.amp.GradScaler()
    for epoch in range(10):
        model.train()
        for ids in training:
            with torch.autocast("cuda", torch.float16):
                loss = model(ids.cuda(non_blocking=True))
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        model.eval()
        with torch.no_grad(), torch.autocast("cuda", torch.float16):
            losses = [model(ids.cuda()).item() for ids in validation]
        print(f"epoch {epoch}: loss {sum(losses) / len(losses):.3f}")
        torch.save(model.state_dict(), "tagger.pt")


if __name__ == "__main__":
    main()
