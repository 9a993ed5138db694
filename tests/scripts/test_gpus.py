"""One process on several GPUs."""

import pytest
from forked_scripts import forked_scripts  # noqa: F401
from script_models import LLAMA, write_model
from scripting import line_of, run_script

from memfit.core.catalogue import find_device
from memfit.core.units import GIB, MIB

pytestmark = pytest.mark.slow

TWO = "--device t4 --devices 2"
START = """
    import copy, json, pickle, threading, torch
    from torch import nn
    cuda, found = torch.cuda, {}
    def half(gpu):
        return nn.Sequential(nn.Linear(1024, 4096), nn.GELU(), nn.Linear(4096, 1024)).to(gpu)
    def train(forward, weights, steps=3):
        optimizer = torch.optim.AdamW(weights, foreach=True)
        for step in range(steps):
            forward().backward()
            optimizer.step()
            optimizer.zero_grad()
"""
SPLIT = """
    first, second = half(0), half(1)
    def forward():
        return second(first(torch.ones(512, 1024, device=0)).to(1)).sum()
    weights = [*first.parameters(), *second.parameters()]
"""


def peaks(run):
    assert run.result, run.output
    return {each["rank"]: each["peak_allocated_bytes"] for each in run.result["ranks"]}


def verdicts(run):
    assert run.result, run.output
    return [each["verdict"] for each in run.result["ranks"]]


def codes(run):
    assert run.result, run.output
    return {each["code"] for each in run.result["findings"]}


def test_each_gpu_has_its_own_memory_streams_and_errors(tmp_path):
    script = """
        class Padded(torch.autograd.Function):
            forward = staticmethod(lambda context, x: x.clone())
            backward = staticmethod(lambda context, gradient: gradient + torch.zeros(4, device="cuda"))
        x = torch.ones(4, device="cuda", requires_grad=True)
        y = x.to(1)
        Padded.apply(y).sum().backward()
        with cuda.device(1):
            made = [torch.ones(2, device="cuda"), torch.ones(2).cuda(), torch.tensor([1], device="cuda")]
            made += [nn.Linear(2, 2).to("cuda").weight, cuda.FloatTensor(2), torch.ones(2**28, device="cuda")]
            thread = threading.Thread(target=lambda: found.update(in_thread=cuda.current_device()))
            thread.start(), thread.join()
        made += [pickle.loads(pickle.dumps(made[0])), copy.deepcopy(made[0]), made[0].nonzero(), y.softmax(0)]
        with cuda.stream(side := cuda.Stream(1)):
            found["streams"] = [cuda.current_device(), cuda.current_stream() == side, cuda.current_stream(0).stream_id]
        found["places"] = [cuda.current_device(), x.grad.get_device(), sorted({each.get_device() for each in made})]
        found["allocated"] = [cuda.memory_allocated(), cuda.memory_allocated("cuda:1") >> 20]
        found["less_free"] = (cuda.mem_get_info(0)[0] - cuda.mem_get_info(1)[0]) >> 20
        found["value"] = made[2].to(0).item()
        for line in ("x + y", "x @ y", "torch.cat([x, y])", "x.sum() * y.sum()", "torch.empty(2**32, device=1)"):
            try:
                eval(line)
            except RuntimeError as error:
                found.setdefault("errors", []).append(str(error))
        print(json.dumps(found))
    """
    found = run_script(tmp_path, START, script, flags=TWO).printed()
    *mixed, full = found.pop("errors")
    assert len(mixed) == 4 and all("two devices, cuda:0 and cuda:1" in error for error in mixed)
    assert "GPU 1 has a total capacity" in full
    expected = {"in_thread": 0, "streams": [1, True, 0], "places": [0, 0, [1]], "allocated": [1024, 1024]}
    assert found == expected | {"less_free": 1024, "value": 1}


def test_each_half_of_a_split_needs_what_it_does_alone(tmp_path):
    split = run_script(tmp_path, START, SPLIT, "train(forward, weights)", flags=TWO)
    halves = """
        first, second = half(0), half(1)
        def alone():
            first(torch.ones(512, 1024, device=0)).backward(torch.empty(512, 1024, device=0))
            return second(torch.ones(512, 1024, device=1, requires_grad=True)).sum()
        train(alone, [*first.parameters(), *second.parameters()])
    """
    assert peaks(split) == peaks(run_script(tmp_path, START, halves, flags=TWO))
    only_second = "model = half(1); train(lambda: model(torch.ones(512, 1024, device=1)).sum(), model.parameters())"
    on_second = run_script(tmp_path, START, only_second, flags=TWO).result
    on_first = run_script(tmp_path, START, only_second.replace("(1)", "(0)").replace("=1)", "=0)")).result
    for name in ("peak_allocated_bytes", "peak_reserved_bytes", "step_seconds", "ranks"):
        assert on_second[name] == on_first[name]
    assert split.result["step_seconds"] > 2 * on_first["step_seconds"]  # The GPUs take turns, and copy.


def test_an_oom_on_the_second_gpu_is_run_again_to_its_end(tmp_path):
    ballast = "ballast = torch.empty(cuda.mem_get_info(1)[0] - 50 * 2**20, dtype=torch.uint8, device=1)"
    run = run_script(tmp_path, START, SPLIT, ballast, "train(forward, weights)", flags=TWO)
    assert (run.status, run.result["worst_rank"], verdicts(run)) == (1, 1, ["fits", "does-not-fit"])
    assert run.script["optimizer_steps"] == 3


@pytest.mark.parametrize(("is_training", "unit"), [(True, "step"), (False, "evaluation batch")])
def test_a_leak_fills_the_emptier_gpu(tmp_path, is_training, unit):
    script = f"""
        ballast, model, kept = torch.empty(2**31, device=0), nn.Linear(8, 8).cuda(), []
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        def step(leaks):
            loss = model(torch.ones(2, 8, device=0)).sum()
            kept.append(torch.empty(2**24 * leaks, device=1))
            return loss
        for _ in range(100_000):
            step({is_training}).backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            for batch in torch.utils.data.DataLoader(range(5000)):
                step(True)
    """
    run = run_script(tmp_path, START, script, flags=f"{TWO} --memory 12GiB")
    assert (run.result["worst_rank"], verdicts(run)[1]) == (1, "does-not-fit"), run.output
    leak = run.script["leaks"][0]
    assert (leak["gpu"], leak["unit"]) == (1, unit) and leak["line"].startswith(line_of(tmp_path, "kept.append"))
    assert leak["fills_at"] == pytest.approx(12 * GIB / (64 * MIB), rel=0.05)


def test_data_parallel_gathers_and_sums_on_the_first_gpu(tmp_path):
    script = """
        model = nn.DataParallel(nn.Linear(4096, 4096, bias=False).cuda())
        def held():
            return [cuda.memory_allocated(gpu) // 2**20 for gpu in range(3)]
        output = model(torch.ones(3 * 256, 4096).cuda())
        found["forward"] = held()
        output.sum().backward()
        del output
        found["backward"], found["peaks"] = held(), [cuda.max_memory_allocated(gpu) // 2**20 for gpu in range(3)]
        print(json.dumps(found))
    """
    run = run_script(tmp_path, START, script, flags="--device t4 --devices 3")
    weight, rows, workspace = 64, 4, 8
    assert run.printed() == {
        "forward": [weight + 2 * 3 * rows + workspace, rows + workspace, rows + workspace],
        "backward": [2 * weight + 2 * workspace, 2 * workspace, 2 * workspace],
        "peaks": [3 * weight + 3 * rows + 2 * workspace, *[weight + 2 * rows + 2 * workspace] * 2],
    }
    assert run.result["worst_rank"] == 0 and "nccl" in codes(run)


def test_an_oom_in_every_replica_counts_once(tmp_path):
    script = """
        model = nn.DataParallel(nn.Linear(8, 2**20).cuda())
        train(lambda: model(torch.ones(2**13, 8)).sum(), model.parameters())
    """
    run = run_script(tmp_path, START, script, flags=TWO)
    assert "in replica 0 on device 0" in run.output
    assert (verdicts(run), run.script["optimizer_steps"]) == (["does-not-fit"] * 2, 3)
    assert peaks(run)[0] > 3 * 16 * GIB > peaks(run)[1] > 16 * GIB


def test_device_maps_place_and_train_a_model(tmp_path):
    write_model(tmp_path / "model", LLAMA, num_hidden_layers=4)
    script = """
        import peft, transformers
        def load(device_map, **options):
            return transformers.AutoModelForCausalLM.from_pretrained("model", device_map=device_map, **options)
        def places(model):
            return sorted({str(weight.device) for weight in model.parameters()})
        def fit(model):
            rows = [{"input_ids": row, "labels": row} for row in torch.randint(4, 14, (8, 16))]
            arguments = transformers.TrainingArguments("out", per_device_train_batch_size=2, max_steps=1, fp16=True)
            trainer = transformers.Trainer(model, arguments, train_dataset=rows)
            trainer.train()
            return [*places(model), trainer.args.train_batch_size]
        size = load("sequential").get_memory_footprint()
        found["sequential"] = places(load("sequential")), places(load("sequential", max_memory={0: size // 2, 1: size}))
        found["auto"], found["data_parallel"] = fit(load("auto")), fit(load(None))
        quantized = load("balanced", quantization_config=transformers.BitsAndBytesConfig(load_in_4bit=True))
        found["qlora"] = fit(peft.get_peft_model(peft.prepare_model_for_kbit_training(quantized), peft.LoraConfig()))
        offloaded = load("auto", max_memory={0: size // 2})
        found["offloaded"] = [*places(offloaded), offloaded(torch.ones(1, 4, dtype=int)).logits.shape[1]]
        try:
            fit(offloaded)
        except RuntimeError as error:
            found["error"] = str(error).split()[-1]  # The Trainer tries DataParallel on it.
        print("\\n" + json.dumps(found))
    """
    run = run_script(tmp_path, START, script, flags=TWO)
    both = ["cuda:0", "cuda:1"]
    assert run.result, run.output
    assert run.printed() == {
        "sequential": [["cuda:0"], both],
        "auto": [*both, 2],
        "data_parallel": ["cuda:0", 4],
        "qlora": [*both, 2],
        "offloaded": ["cuda:0", "meta", 4],
        "error": "meta",
    }
    assert "device-map-offloads" in codes(run) and run.result["verdict"] == "unknown"


def test_a_model_that_is_too_large_for_the_gpus_is_shown_whole(tmp_path):
    write_model(tmp_path / "model", LLAMA, hidden_size=8192, intermediate_size=32768, num_hidden_layers=10)
    script = "import transformers; transformers.AutoModelForCausalLM.from_pretrained('model', device_map='auto')"
    run = run_script(tmp_path, script, flags=TWO)
    assert verdicts(run) == ["does-not-fit"] * 2 and "device-map-spills" in codes(run)
    assert sum(peaks(run).values()) == pytest.approx(4 * 10 * 8192 * 3 * (32768 + 8192), rel=0.03)


@pytest.mark.parametrize(
    ("start", "stray_bytes"),
    [
        ("torch.save(torch.ones(2**28, device='cuda:0'), 'a.pt'); cuda.set_device(rank); torch.load('a.pt')", GIB),
        ("early = torch.ones(2**28, device='cuda'); cuda.set_device(rank)", GIB),
        ("cuda.set_device(rank); second = torch.ones(2**28, device=(rank + 1) % 4)", GIB),
        ("note = 'cuda:0'", 0),
    ],
    ids=["load", "before set_device", "a neighbour", "none"],
)
def test_what_ranks_put_on_the_gpus_of_others_is_counted(tmp_path, start, stray_bytes):
    script = f"""
        def main(rank):
            {start}
            torch.distributed.init_process_group("nccl", rank=rank, world_size=4)
            model = nn.parallel.DistributedDataParallel(half(rank), device_ids=[rank])
            train(lambda: model(torch.ones(8, 1024).to(rank)).sum(), model.parameters(), steps=2)
        torch.multiprocessing.spawn(main, nprocs=4)
    """
    run = run_script(tmp_path, START, script, flags="--device t4 --devices 4")
    assert ("shared-gpu" in codes(run), list(peaks(run))) == (bool(stray_bytes), [0, 1])
    context_bytes = find_device("t4").context_bytes
    others_bytes = 3 * (stray_bytes + context_bytes) if stray_bytes else 0
    assert run.result["device"]["context_bytes"] == context_bytes + others_bytes
