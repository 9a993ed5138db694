"""What cannot be sized is refused by name."""

import pytest
from script_models import LLAMA, write_model
from scripting import run_script

pytestmark = pytest.mark.slow


def test_importing_a_library_of_kernels(tmp_path):
    script = """
        try:
            import vllm
        except ImportError as error:
            print("caught:", error)
        import vllm
    """
    run = run_script(tmp_path, script)
    assert (run.status, run.result) == (2, None)
    assert "caught: No module named 'vllm'" in run.output
    assert "error: The script needs vllm" in run.output


def test_options_that_ask_for_such_kernels(tmp_path):
    write_model(tmp_path / "model", LLAMA)
    write_model(tmp_path / "gptq", LLAMA, quantization_config={"quant_method": "gptq", "bits": 4})
    reasons = {
        'load("gptq")': "gptq quantization",
        'load("model", attn_implementation="flash_attention_4")': "kernels of flash_attention_4",
        'load("model", attn_implementation="someone/attention")': "kernels of someone/attention",
        "flash_attn.flash_attn_with_kvcache()": "flash-attn's flash_attn_with_kvcache",
        'kernels.get_kernel("someone/activation")': "hub kernel someone/activation",
    }
    script = f"""
        import accelerate, flash_attn, json, kernels
        from transformers import AutoModel, TrainingArguments
        load, errors = AutoModel.from_pretrained, {{}}
        for line in {list(reasons)}:
            try:
                eval(line)
            except Exception as error:
                errors[line] = str(error)
        print(json.dumps(errors))
    """
    pytest.importorskip("kernels")
    run = run_script(tmp_path, script, flags="--device a100-40gb")
    for line, reason in reasons.items():
        assert reason in run.printed()[line], line
    assert run.status == 2
    assert "The script caught that error" in " ".join(run.output.split())
