import pytest
import torch
from corpora import everything, said, score, sentence, words
from small_configs import small_config

from memfit.core.errors import InputError
from memfit.core.job import Job
from memfit.data.packing import prove_isolation
from memfit.models.sources import ModelSource, find_model
from memfit.tasks.base.resolve import resolve

PROMPT = "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
TURNS = "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content | trim }}<end>\n{% endfor %}"
MARKED = (
    "{% for m in messages %}<turn>{{ m.role }}\n{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<end>"
    "{% endgeneration %}{% else %}{{ m.content }}<end>{% endif %}\n{% endfor %}"
)
THINKS_LAST = TURNS.replace("{{ m.content", "{% if loop.last and m.role == 'assistant' %}think {% endif %}{{ m.content")
BRACKETS = "<s>{% for m in messages %}{{ m.content }}{{ ' </s>' if m.role == 'assistant' else ' : ' }}{% endfor %}"
NEVER_ENDS = "{% for m in messages %}{{ m.role }} : {{ m.content }}\n{% endfor %}"


def chat(*contents):
    return {"messages": [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(contents)]}


def chats(count):
    return [chat(sentence(row, 1 + row % 5), sentence(-row, 1 + row % 7)) for row in range(count)]


@pytest.mark.parametrize(
    ("template", "scored"),
    [
        (TURNS + PROMPT, "w1 w2 <end> assistant w4 <end>"),
        (TURNS, "w1 w2 <end> assistant w4 <end>"),
        (MARKED + PROMPT, "w1 w2 <end> assistant w4 <end>"),
        (THINKS_LAST + PROMPT, "w1 w2 <end> think assistant w4 <end>"),
        (TURNS + "{% if not add_generation_prompt %}</s>{% endif %}" + PROMPT, "w1 w2 <end> assistant w4 <end>"),
        (BRACKETS, "w1 w2 </s> assistant w4 </s>"),
        (NEVER_ENDS, "w1 w2 assistant w4 </s>"),
        (None, "w1 w2 </s> assistant w4 </s>"),
    ],
    ids=["plain", "no prompt", "marked", "rewrites turns", "closes", "brackets", "never ends", "none"],
)
def test_the_loss_is_on_the_answers_only(bench, template, scored):
    row = chat("w1 w2", "w1 w2", "w3", "assistant w4")  # The answers also occur outside their turns.
    corpus = bench.prepare("llama", bench.write([row]), template)
    batch = everything(corpus.training)
    ids, labels = batch["input_ids"][0], batch["labels"][0]
    assert words(corpus, labels) == scored
    assert words(corpus, ids[: (labels != -100).nonzero()[0]]).count("w1 w2") == 1
    rendered = corpus.preprocessor.apply_chat_template(row["messages"], return_dict=True)["input_ids"]
    assert ids.tolist() == rendered + [2] * (template == NEVER_ENDS)


@pytest.mark.parametrize(
    ("template", "text", "scored"),
    [(None, "<s> w1 w2 </s>", "w2 </s>"), (TURNS, "<turn> user w1 <end> <turn> assistant w2 <end>", "w2 <end>")],
)
def test_prompts_and_completions(bench, template, text, scored):
    corpus = bench.prepare("llama", bench.write([{"prompt": "w1", "completion": "w2"}]), template)
    batch = everything(corpus.training)
    assert (words(corpus, batch["input_ids"][0]), words(corpus, batch["labels"][0])) == (text, scored)


def test_cut_and_unanswered_chats_are_counted(bench):
    rows = [chat("w1", "w2"), chat("w1", sentence(0, 30)), chat(sentence(0, 30), "w2")]
    corpus = bench.prepare("llama", bench.write(rows), TURNS, seq=16, skip_unusable=True)
    assert len(corpus.training) == 2
    assert "1 of 3 examples are truncated" in said(corpus)
    assert "1 of 3 examples have no answer within --seq 16" in said(corpus)


def test_a_template_that_refuses_names_the_line(bench):
    template = "{% if messages | length > 2 %}{{ raise_exception('too long') }}{% endif %}" + TURNS
    with pytest.raises(InputError, match=r"rows.jsonl.*2.*too long"):
        bench.prepare("llama", bench.write([chat("w1", "w2"), chat("w1", "w2", "w3", "w4")]), template)


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_packed_rows_have_the_loss_and_gradients_of_separate_ones(bench, model_type, attention):
    path = bench.write(chats(24))
    apart, packed = (bench.prepare(model_type, path, TURNS, seq=48, packing=packing) for packing in (False, True))
    model = bench.model(packed).eval()
    model.set_attn_implementation(attention)

    def gradients(batch):
        return torch.cat([g.flatten() for g in torch.autograd.grad(model(**batch).loss, list(model.parameters()))])

    expected, batch = gradients(everything(apart.training)), everything(packed.training)
    assert len(packed.training) <= 8
    assert (gradients(batch) - expected).norm() < 1e-5 * expected.norm()
    leaking = batch | {"attention_mask": torch.ones_like(batch["input_ids"])}
    assert (gradients(leaking) - expected).norm() > 1e-2 * expected.norm()


def test_packed_lines_never_predict_the_next_line(bench):
    path = bench.write("w1 w2\nw3 w4\n")
    corpus = bench.prepare("gpt2", path, seq=8, line_by_line=True, packing=True, eval_data=path)
    assert words(corpus, everything(corpus.training)["labels"][0]) == "w2 </s> w4 </s>"
    model = bench.model(corpus).eval()
    assert score(model, corpus)["loss"] == pytest.approx(model(**everything(corpus.training)).loss.item(), rel=1e-5)


def prove(source, **flags):
    job = Job("model", task="causal-lm", seq=32, **flags)
    prove_isolation(source, job, resolve(source, job).outline)


@pytest.mark.parametrize(
    ("model_type", "fields"), [("mamba", {}), ("bloom", {}), ("lfm2", {"layer_types": ["full_attention", "conv"]})]
)
def test_models_that_leak_are_refused(model_type, fields):
    with pytest.raises(InputError, match="change the logits of the next"):
        prove(ModelSource(small_config(model_type) | fields))


def test_a_large_model_is_proven_without_its_weights_and_a_cache_spoils_it():
    state = torch.get_rng_state()
    prove(find_model("llama-3.2-1b"))
    assert torch.equal(torch.get_rng_state(), state)
    with pytest.raises(InputError, match="change the logits of the next"):
        prove(find_model("llama-3.2-1b"), set={"use_cache": True})
