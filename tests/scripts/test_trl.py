"""Scripts on TRL's trainers."""

import sys

import pytest
from script_models import LLAMA, assumes, contents, write_model
from scripting import EXAMPLES, run_command, run_script

datasets = pytest.importorskip("datasets")
pytest.importorskip("trl")

pytestmark = pytest.mark.slow

CARD = "--device a100-40gb"


@pytest.mark.parametrize("flags", [["--qlora"], ["--packing"]])
def test_the_sft_example(tmp_path, flags):
    folder = write_model(tmp_path / "model", LLAMA, vocab_size=128_000)
    run = run_command(tmp_path, sys.executable, EXAMPLES / "sft_trainer.py", "--model", folder, *flags, flags=CARD)
    assert (run.status, run.script["ending"], run.result["warnings"]) == (0, "settled", []), run.output
    assert run.script["leaks"] == []
    assert assumes(run, "TRL computes its loss with its Triton kernels")
    assert assumes(run, "flash-attn") == ("--packing" in flags)
    assert run.result["peak_allocated_bytes"] < 4 * 900 * 128_000  # Those kernels never hold all the logits.
    assert run.result["host_bytes_by_stage"]["save"] == pytest.approx(
        (2 if "--qlora" in flags else 4) * run.result["model"]["trainable_parameters"]
    )
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("precomputes", [False, True])
def test_dpo_keeps_no_reference_log_probabilities(tmp_path, precomputes):
    write_model(tmp_path / "model", LLAMA)
    pairs = [{"prompt": "the river ", "chosen": "rose " * (i % 50 + 1), "rejected": "fell again"} for i in range(2000)]
    datasets.Dataset.from_list(pairs).save_to_disk(tmp_path / "pairs")
    script = f"""
        import json, datasets, trl
        arguments = trl.DPOConfig("out", precompute_ref_log_probs={precomputes})
        trainer = trl.DPOTrainer("model", args=arguments, train_dataset=datasets.load_from_disk("pairs"))
        print(json.dumps({{"columns": trainer.train_dataset.column_names, "rows": len(trainer.train_dataset)}}))
        trainer.train()
    """
    run = run_script(tmp_path, script, flags=CARD)
    assert (run.status, run.script["ending"], run.result["warnings"]) == (0, "settled", []), run.output
    assert ("ref_chosen_logps" in run.printed()["columns"], run.printed()["rows"]) == (precomputes, 2000)
    assert run.script["longest_batch"]["shape"] == [16, 53]
    copies = run.result["bytes_by_kind"]["weights"] / (4 * run.result["model"]["parameters"])
    assert copies == pytest.approx(1 if precomputes else 2, rel=0.01)
    assert not any(b"ref_chosen_logps" in (data or b"") for data in contents(tmp_path / "pairs").values())


def test_grpo_keeps_every_token_of_its_completions(tmp_path):
    write_model(tmp_path / "model", LLAMA)
    script = """
        import json, datasets, trl

        def reward(completion_ids, **_):
            print("\\n" + json.dumps({"lengths": list(map(len, completion_ids))}))
            return [float(row) for row in range(len(completion_ids))]

        prompts = datasets.Dataset.from_list([{"prompt": "the river"}] * 4)
        sizes = {"per_device_train_batch_size": 4, "num_generations": 2, "max_completion_length": 6}
        trl.GRPOTrainer("model", reward, trl.GRPOConfig("out", max_steps=2, **sizes), prompts).train()
    """
    run = run_script(tmp_path, script, flags=CARD)
    assert (run.status, run.printed()) == (0, {"lengths": [6] * 4}), run.output
