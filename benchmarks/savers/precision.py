"""How far the plain and the chunked loss's gradients are from fp64's. It downloads DistilGPT-2."""

import copy
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import memfit
from benchmarks.running import Lines, Options

_MODEL, _TOKENS = "distilbert/distilgpt2", 128


def run(options: Options) -> Lines:
    ids = AutoTokenizer.from_pretrained(_MODEL)(topics["class"], return_tensors="pt").input_ids[:, :_TOKENS]
    plain = AutoModelForCausalLM.from_pretrained(_MODEL).eval()
    exact, chunked = copy.deepcopy(plain).double(), memfit.apply(copy.deepcopy(plain), loss="chunked")
    # transformers' own loss would cast the logits to fp32.
    torch.nn.functional.cross_entropy(exact(ids).logits[0, :-1], ids[0, 1:]).backward()
    for name, model in (("plain", plain), ("chunked", chunked)):
        model(ids, labels=ids).loss.backward()
        pairs = zip(model.parameters(), exact.parameters(), strict=True)
        worst = max(float((ours.grad - true.grad).norm() / true.grad.norm()) for ours, true in pairs)
        yield f"\n{name}: {worst:.0e}, relative, in the worst weight's gradient."
