"""Train on two hosts under torchrun, kill a rank, and resume. The hosts are network namespaces, which need root."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
from safetensors.torch import load_file

from benchmarks.running import Lines, Options, target

_STEPS, _SAVE_EVERY = 60, 10
_ADDRESSES = "10.77.0.1", "10.77.0.2"  # They exist only inside the two namespaces.
_PATIENCE_SECONDS = 600
_CONFIG = {"model_type": "llama", "vocab_size": 256, "hidden_size": 64, "intermediate_size": 160}
_CONFIG |= {"num_hidden_layers": 2, "num_attention_heads": 4, "attention_dropout": 0.1}


def run(options: Options) -> Lines:
    if sys.platform != "linux" or os.geteuid() != 0 or shutil.which("ip") is None:
        yield "\nNot measured: it needs Linux, root and iproute2."
        return
    with tempfile.TemporaryDirectory() as folder:
        yield from _kill_and_resume(Path(folder))


def _kill_and_resume(folder: Path) -> Lines:
    (folder / "model").mkdir()
    (folder / "model" / "config.json").write_text(json.dumps(_CONFIG))
    shutil.copy(Path(__file__), folder / "text.txt")
    with _two_hosts() as hosts:
        for launcher in _launch(hosts, folder, "unbroken", 29601):
            assert launcher.wait(_PATIENCE_SECONDS) == 0
        launchers = _launch(hosts, folder, "broken", 29602)
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not (folder / "broken" / f"checkpoint-{_SAVE_EVERY}").exists():
            assert time.monotonic() < deadline and launchers[0].poll() is None
            time.sleep(0.01)
        psutil.Process(launchers[1].pid).children()[0].kill()
        killed = time.monotonic()
        assert all(launcher.wait(_PATIENCE_SECONDS) for launcher in launchers)
        stop_seconds = time.monotonic() - killed
        for launcher in _launch(hosts, folder, "broken", 29603):
            assert launcher.wait(_PATIENCE_SECONDS) == 0
    unbroken, broken = (load_file(folder / name / "model.safetensors") for name in ("unbroken", "broken"))
    step = json.loads((folder / "29603-0.json").read_text())["resumed_from_step"]
    yield f"\nBoth launchers had ended {stop_seconds:.1f} s after the kill. The run resumed from step {step}."
    difference = max(float((unbroken[name] - broken[name]).abs().max()) for name in unbroken)
    yield target("Largest difference from an unbroken run's weights", difference, at_most=0)


@contextmanager
def _two_hosts() -> Iterator[list[str]]:
    hosts = [f"memfit-{os.getpid()}-{number}" for number in range(2)]
    try:
        for host in hosts:
            _ip(f"netns add {host}")
        _ip(f"link add wire netns {hosts[0]} type veth peer name wire netns {hosts[1]}")
        for host, address in zip(hosts, _ADDRESSES, strict=True):
            for command in (f"address add {address}/24 dev wire", "link set wire up", "link set lo up"):
                _ip(f"-n {host} {command}")
        yield hosts
    finally:
        for host in hosts:
            subprocess.run(["ip", "netns", "delete", host], check=False)


def _ip(command: str) -> None:
    subprocess.run(["ip", *command.split()], check=True)


def _launch(hosts: list[str], folder: Path, output: str, port: int) -> list[subprocess.Popen[bytes]]:
    train = f"-m memfit train model --data text.txt --tokenizer bytes --from-scratch --output {output} --resume --json"
    train += f" --parallel fsdp --batch 2 --grad-accum 2 --seq 32 --lr 1e-3 --steps {_STEPS} --save-every {_SAVE_EVERY}"
    launchers = []
    for rank, host in enumerate(hosts):
        torchrun = f"-m torch.distributed.run --nnodes 2 --node-rank {rank} --master-addr {_ADDRESSES[0]}"
        command = ["ip", "netns", "exec", host, sys.executable, *f"{torchrun} --master-port {port} {train}".split()]
        with (folder / f"{port}-{rank}.json").open("w") as out, (folder / f"{port}-{rank}.log").open("w") as log:
            environment = os.environ | {"GLOO_SOCKET_IFNAME": "wire", "OMP_NUM_THREADS": "1"}
            launchers.append(subprocess.Popen(command, cwd=folder, env=environment, stdout=out, stderr=log))
    return launchers
