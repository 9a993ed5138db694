"""Lightning's Trainer and Fabric, as scripts."""

import re
import sys

import pytest
from scripting import EXAMPLES, line_of, run_command, run_script

import memfit

pytest.importorskip("lightning")

MODULE = """
    import json, torch, lightning as L
    from torch.utils.data import DataLoader, TensorDataset

    seen = {"dtypes": set(), "train": 0, "validation": 0, "test": 0}

    def loader(count, batch):
        return DataLoader(TensorDataset(torch.zeros(count, 64)), batch_size=batch)

    class Net(L.LightningModule):
        def __init__(self, batch_size=8):
            super().__init__()
            self.batch_size = batch_size
            self.layers = torch.nn.Sequential(torch.nn.Linear(64, 4096), torch.nn.ReLU(), torch.nn.Linear(4096, 64))

        def loss(self, rows, stage):
            seen[stage] += 1
            output = self.layers(rows)
            seen["dtypes"].add(str(output.dtype))
            return output.float().square().mean()

        def training_step(self, batch):
            return self.loss(batch[0], "train")

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())
"""
VALIDATES = """
    class Validated(Net):
        def validation_step(self, batch):
            wide = torch.empty(2**28, dtype=torch.uint8, device=self.device)
            self.log("loss", self.loss(batch[0], "validation"))

        def test_step(self, batch):
            self.log("test_loss", self.loss(batch[0], "test"))
"""
REPORT = 'print("\\n" + json.dumps(seen | {"dtypes": sorted(seen["dtypes"])}))'


def files_in(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_a_long_run_skips_ahead_to_validation_and_tests_its_best_checkpoint(tmp_path):
    (tmp_path / "saved").mkdir()
    for name in ("best.ckpt", "last.ckpt", "epoch=3-step=9.ckpt"):
        (tmp_path / "saved" / name).write_bytes(name.encode())
    before = files_in(tmp_path / "saved")
    script = """
        saver = L.pytorch.callbacks.ModelCheckpoint(
            "saved", "best", monitor="loss", save_last=True, enable_version_counter=False
        )
        trainer = L.Trainer(
            precision="16-mixed", accumulate_grad_batches=4, gradient_clip_val=1, min_epochs=20, max_epochs=50,
            check_val_every_n_epoch=5, num_sanity_val_steps=0, logger=L.pytorch.loggers.CSVLogger("logs"),
            callbacks=[saver, L.pytorch.callbacks.LearningRateMonitor()],
        )
        trainer.fit(Validated(), loader(40_000, 8), loader(4000, 8))
        open(f"{trainer.logger.log_dir}/notes.txt", "w").close()
        trainer.test(dataloaders=loader(16, 8), ckpt_path="best")
    """
    run = run_script(tmp_path, MODULE, VALIDATES, script, REPORT)
    seen = run.printed()
    assert seen["dtypes"] == ["torch.float16"]
    assert seen["train"] == 4 * run.script["optimizer_steps"] < 100
    assert 0 < seen["validation"] < 20
    assert seen["test"] == 2
    assert (run.script["ending"], run.script["evaluated"], run.result["warnings"]) == ("settled", True, [])
    assert run.result["peak_site"]["phase"] == "evaluation"
    assert next(iter(run.result["bytes_by_line"])).startswith(line_of(tmp_path, "wide ="))
    assert run.result["model"]["architecture"] == "Validated"
    assert {"(evaluation)", "layers.*"} <= run.result["bytes_by_module"].keys()
    assert files_in(tmp_path / "saved") == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["saved", "train.py"]
    assert any("best.ckpt" in action for action in run.script["withheld"])


@pytest.mark.slow
def test_the_sanity_check_does_not_stand_for_validation(tmp_path):
    script = """
        L.Trainer(precision="bf16-mixed", max_steps=9000, val_check_interval=2000).fit(
            Validated(), loader(40_000, 8), loader(40, 8)
        )
    """
    run = run_script(tmp_path, MODULE, VALIDATES, script, REPORT, flags="--device a100-40gb")
    assert run.printed() == {"dtypes": ["torch.bfloat16"], "train": 5, "validation": 2 + 5, "test": 0}
    assert [path.name for path in tmp_path.iterdir()] == ["train.py"]


@pytest.mark.slow
def test_the_batch_size_finder_meets_a_full_card_and_training_goes_on(tmp_path):
    script = """
        class Hungry(Net):
            def training_step(self, batch):
                scratch = torch.empty(len(batch[0]), 2**28, dtype=torch.uint8, device=self.device)
                return super().training_step(batch)

            def train_dataloader(self):
                return loader(40_000, self.batch_size)

        model, trainer = Hungry(), L.Trainer(max_epochs=2)
        seen["found"] = L.pytorch.tuner.Tuner(trainer).scale_batch_size(model)
    """
    run = run_script(tmp_path, MODULE, script, REPORT, "trainer.fit(model)")
    assert run.printed()["found"] == 32
    assert run.result["verdict"] == "tight"
    assert run.script["caught_out_of_memory"] == 1
    assert run.script["peak_by_batch"]["64"] is None
    assert run.script["peak_by_batch"]["32"] == pytest.approx(8 * 2**30, rel=0.01)
    assert (run.script["ending"], run.script["leaks"]) == ("settled", [])
    assert [path.name for path in tmp_path.iterdir()] == ["train.py"]


@pytest.mark.slow
def test_fabric(tmp_path):
    (tmp_path / "state.ckpt").write_bytes(b"mine")
    script = """
        fabric = L.Fabric(precision="16-mixed", loggers=L.fabric.loggers.CSVLogger("logs", flush_logs_every_n_steps=1))
        fabric.launch()
        with fabric.init_module():
            model = Net().layers
        model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters()))
        for index, (rows,) in enumerate(fabric.setup_dataloaders(loader(40_000, 8))):
            with fabric.no_backward_sync(model, enabled=index % 2 == 0):
                loss = model(rows).square().mean()
                fabric.backward(loss)
            if index % 2:
                fabric.clip_gradients(model, optimizer, max_norm=1)
                optimizer.step()
                optimizer.zero_grad()
                fabric.log("loss", loss)
                fabric.save("state.ckpt", {"model": model, "optimizer": optimizer})
                fabric.load("state.ckpt", {"model": model})
                print(json.dumps({"device": str(rows.device)}))
    """
    run = run_script(tmp_path, MODULE, script)
    weights_bytes = 4 * (2 * 64 * 4096 + 4096 + 64)
    assert run.printed() == {"device": "cuda:0"}
    assert run.script["backward_passes"] == 2 * run.script["optimizer_steps"] < 40
    assert run.result["model"]["architecture"] == "Sequential"
    assert run.result["peak_allocated_bytes"] > 4 * weights_bytes
    assert (tmp_path / "state.ckpt").read_bytes() == b"mine"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["state.ckpt", "train.py"]


@pytest.mark.slow
@pytest.mark.parametrize("launch", ["L.Trainer(devices=2)", "L.Fabric(devices=2)"])
def test_missing_cards_are_refused_by_name(tmp_path, launch):
    run = run_script(tmp_path, "import lightning as L", launch)
    assert run.status == 2
    assert "Add --devices 2" in run.output


@pytest.mark.slow
def test_the_led_example_prints_the_peak_and_agrees_with_the_same_job_by_flags(tmp_path):
    run = run_command(tmp_path, "HF_HUB_OFFLINE=1", sys.executable, EXAMPLES / "lightning_led.py")
    printed = [int(size.replace(",", "")) for size in re.findall(r"max_memory_allocated: ([\d,]+)", run.output)]
    assert len(printed) == run.script["backward_passes"]
    assert printed[-1] == pytest.approx(run.result["peak_allocated_bytes"] / 2**20, rel=0.005)
    job = {"batch": 2, "seq": 2048, "target_seq": 256, "global_tokens": "1%", "window": 512, "checkpointing": True}
    job |= {"precision": "amp-fp16", "optimizer_impl": "foreach", "padding": "none", "max_grad_norm": 0}
    expected = memfit.estimate("led-base", device="t4", **job)
    assert run.result["peak_allocated_bytes"] == pytest.approx(expected.peak_allocated_bytes, rel=0.02)
