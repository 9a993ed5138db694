"""A simulated run must not harm what is on the disk, or reach the hub or a tracker."""

import json
import os
import sqlite3
import subprocess
import sys
import textwrap
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer

import h5py
import pyarrow.parquet
import pytest
import torch
from scripting import FORWARD, run_script

TRAINS = """
    import json, os, subprocess, sys, torch
    model = torch.nn.Linear(8, 8).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        model(torch.ones(2, 8, device="cuda")).sum().backward()
        optimizer.step()
"""
CARELESS = """
    import json, os, pickle, shutil
    from pathlib import Path
    import huggingface_hub, safetensors.torch, torch, wandb
    from torch.utils.tensorboard import SummaryWriter

    wandb.init(project="real", config={"width": 256})
    writer = SummaryWriter("runs")
    model = torch.nn.Linear(wandb.config.width, 256).cuda()
    model.load_state_dict(torch.load("out/checkpoint-1/model.pt"))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(4, 256, device="cuda")).sum().backward()
    optimizer.step()
    wandb.log({"loss": 1}), writer.add_scalar("loss", 1)

    torch.save(model.state_dict(), "out/checkpoint-1/model.pt")
    with open("out/checkpoint-2/model.pt", "wb") as file:
        torch.save(model, file)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": 7}, "out/best.tmp")
    os.replace("out/best.tmp", "out/best")
    with open("out/unusual.name", "wb") as file:
        torch.save(model.state_dict(), file)
    os.makedirs("out/checkpoint-3")
    Path("out/checkpoint-3/state.json").write_text("{}")
    safetensors.torch.save_file(model.state_dict(), "out/checkpoint-3/model.safetensors")
    with open("out/weights.pkl", "wb") as file:
        pickle.dump(model.weight.detach().cpu().numpy(), file)
    Path("out/metrics.json").write_text("meaningless")
    with open("out/log.txt", "a") as log:
        log.write("second")
    os.remove("out/latest"), os.symlink("checkpoint-3", "out/latest")
    os.rename("out/checkpoint-2", "out/old")
    shutil.copy("out/metrics.json", "out/checkpoint-1/state.json")
    shutil.rmtree("out/checkpoint-1"), os.mkdir("out/checkpoint-1")
    huggingface_hub.HfApi(endpoint="unused").upload_folder(folder_path="out", repo_id="me/model")

    best = torch.load("out/best")
    model.load_state_dict(best["model"]), optimizer.load_state_dict(best["optimizer"])
    model.load_state_dict(safetensors.torch.load_file("out/checkpoint-3/model.safetensors"))
    read_back = [best["step"], best["model"]["weight"].is_cuda, os.path.exists("out/best"), open("out/log.txt").read()]
    Path("scratch.txt").write_text("its own"), os.remove("scratch.txt")
    results = open("results.json", "w")
    json.dump(read_back, results)
    print(json.dumps({"read back": read_back}))
"""


def contents(folder):
    def content(path):
        if path.is_symlink():
            return path.readlink()
        return path.is_dir() or (path.read_bytes(), path.stat().st_mode, path.stat().st_mtime_ns)

    return {path: content(path) for path in folder.rglob("*") if path.name != "train.py"}


def has_landlock():
    try:
        return pytest.importorskip("landlock").landlock_abi_version()
    except OSError:
        return 0


@pytest.fixture
def project(tmp_path):
    """The script's folder. Its parent is then somewhere else."""
    (tmp_path / "project").mkdir()
    return tmp_path / "project"


@pytest.fixture(scope="module")
def careless(tmp_path_factory):
    folder = tmp_path_factory.mktemp("protection")
    for name in ("checkpoint-1", "checkpoint-2"):
        (folder / "out" / name).mkdir(parents=True)
        torch.save(torch.nn.Linear(256, 256).state_dict(), folder / "out" / name / "model.pt")
        (folder / "out" / name / "state.json").write_text(name)
    (folder / "out" / "metrics.json").write_text("real")
    (folder / "out" / "log.txt").write_text("first ")
    (folder / "out" / "latest").symlink_to("checkpoint-2")
    before = contents(folder / "out")
    run = run_script(folder, CARELESS)
    assert run.status == 0, run.output
    return folder, before, run


def test_the_output_folder_is_byte_for_byte_the_same(careless):
    folder, before, _ = careless
    assert contents(folder / "out") == before


def test_the_script_reads_back_what_it_saved_and_leaves_no_new_file(careless):
    folder, _, run = careless
    assert sorted(path.name for path in folder.iterdir()) == ["out", "train.py"]
    assert run.printed() == {"read back": [7, True, True, "first second"]}


@pytest.mark.slow
def test_only_the_libraries_own_caches_are_written_to(project, tmp_path, monkeypatch):
    for name in ("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    names = "nanochat/meta", "huggingface/token", "huggingface/hub/mine", "huggingface/hub/models--a--b/main"
    files = [tmp_path / ".cache" / name for name in (*names, "huggingface/datasets/early", "huggingface/datasets/late")]
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("real")
    writes = [f"open({str(file)!r}, 'w').write('new')" for file in files]
    assert run_script(project, *writes[:-1], FORWARD, writes[-1]).status == 0
    assert [file.read_text() for file in files] == ["real", "real", "real", "new", "new", "real"]


@pytest.mark.parametrize(
    "action",
    [
        "torch.save to out/checkpoint-1/model.pt",
        "safetensors to out/checkpoint-3/model.safetensors",
        "writing out/metrics.json",
        "writing results.json",
        "deleting out/checkpoint-1",
        "moving out/checkpoint-2",
        "the hub's upload_folder for me/model",
        "logging to wandb",
        "logging to tensorboard",
    ],
)
def test_what_was_not_written_is_listed(careless, action):
    assert action in careless[-1].script["withheld"]


FILE_WORK = """
    import glob, json, os, shutil, sys, tarfile
    from tempfile import NamedTemporaryFile, TemporaryDirectory, TemporaryFile
    from pathlib import Path
    import numpy

    def work(root):
        def attempt(function, *names):
            try:
                return function(*(root / name for name in names)) and None
            except OSError as error:
                return type(error).__name__

        def listing():
            kinds = lambda path: (path.is_symlink(), path.is_dir(), path.is_file() and path.read_bytes()[:9].hex())
            return sorted((str(path.relative_to(root)), *kinds(path)) for path in root.rglob("*"))

        seen = [listing()]
        (root / "new/deep").mkdir(parents=True), (root / "new/deep/module_of_its_own.py").write_text("VALUE = 3")
        shutil.copytree(root / "a", root / "copy", symlinks=True), shutil.move(root / "a/b", root / "new/b")
        with open(root / "new/b/two", "r+") as file:
            file.write("T"), seen.append(file.name == str(root / "new/b/two"))
        seen += [attempt(os.rmdir, "a"), attempt(os.remove, "a"), attempt(os.mkdir, "a"), attempt(os.stat, "a/b/two")]
        seen += [attempt(lambda path: open(path, "x"), "a/one"), attempt(lambda path: open(path, "w"), "no/file")]
        (root / "link").write_text("through the link"), os.link(root / "kept", root / "hard"), os.utime(root / "kept")
        seen.append(listing())
        names = "link", "copy/../link", "new/b/two", "no/../kept", "no/such/"
        seen += [os.path.realpath(f"{root}/{name}") for name in names] + [os.path.realpath("/proc/self/root")]
        shutil.rmtree(root / "a"), os.mkdir(root / "a"), os.truncate(root / "copy/one", 1)
        with NamedTemporaryFile(dir=root), TemporaryFile(dir=root), TemporaryDirectory(dir=root):
            seen.append(len(os.listdir(root)))
        with tarfile.open(root / "all.tar", "w") as archive:
            archive.add(root / "new", "new")
        shutil.unpack_archive(root / "all.tar", root / "unpacked"), os.remove(root / "all.tar")
        numpy.arange(3).tofile(root / "array"), seen.append(numpy.memmap(root / "array", "int64").tolist())
        sys.path.append(str(root.absolute() / "new/deep")), sys.modules.pop("module_of_its_own", None)
        seen += [__import__("module_of_its_own").VALUE, listing(), sorted(glob.glob("*/*", root_dir=root))]
        seen.append(sorted((os.path.relpath(top, root), sorted(files)) for top, _, files in os.walk(root)))
        start = os.getcwd()
        os.chdir(root / "new"), Path("here").touch(), seen.append([Path.cwd().name, sorted(os.listdir())])
        os.chdir(start)
        return seen

    print(json.dumps({"inside": work(Path("tree")), "outside": work(Path.cwd().parent / "tree")}))
"""


def test_the_script_sees_its_files_as_a_real_run_would_and_none_changes(project, tmp_path):
    for root in (project / "tree", tmp_path / "tree"):
        (root / "a" / "b").mkdir(parents=True)
        for name in ("a/one", "a/b/two", "kept"):
            (root / name).write_text(name)
        (root / "link").symlink_to("a/one")
    before = contents(tmp_path)
    run = run_script(project, FILE_WORK, FORWARD)
    assert run.status == 0, run.output
    assert contents(tmp_path) == before
    code = textwrap.dedent(FILE_WORK)
    real = subprocess.run([sys.executable, "-B", "-c", code], cwd=project, capture_output=True, check=True)
    assert run.printed() == json.loads(real.stdout)


COMPILED = """
    import h5py, pyarrow.feather, pyarrow.parquet, sqlite3
    seen = []
    for folder in (".", "out", os.getcwd(), os.path.abspath("..")):
        with sqlite3.connect(f"{folder}/results.db") as database:
            database.execute("update best set loss = loss + 1")
        with h5py.File(f"{folder}/results.h5", "a") as file:
            file["loss"][0] += 1
        table = pyarrow.parquet.read_table(f"{folder}/results.parquet")
        pyarrow.parquet.write_table(pyarrow.concat_tables([table, table]), f"{folder}/results.parquet")
        pyarrow.feather.write_feather(table, f"{folder}/new.feather")
        database = sqlite3.connect(f"file:{folder}/results.db?mode=ro", uri=True)
        (loss,) = database.execute("select * from best").fetchone()
        with h5py.File(f"{folder}/results.h5") as file:
            seen.append([loss, int(file["loss"][0]), len(pyarrow.parquet.read_table(f"{folder}/results.parquet"))])
    line = f"mkdir logs; echo 1 >> out/log; rm results.db; echo 2 >> {os.getcwd()}/out/log"
    subprocess.run(line, shell=True, check=True)
    os.system("cp out/log logs")
    print(json.dumps({"seen": seen, "log": open("logs/log").read().split()}))
"""


@pytest.mark.parametrize("landlock", [True, False])
@pytest.mark.slow
def test_compiled_libraries_and_programs_write_to_scratch(project, tmp_path, tmp_path_factory, monkeypatch, landlock):
    if not landlock:
        (missing := tmp_path_factory.mktemp("no-landlock")).joinpath("landlock.py").write_text("raise OSError(38, '')")
        monkeypatch.setenv("PYTHONPATH", str(missing), prepend=os.pathsep)
    (project / "out").mkdir()
    (project / "out" / "log").write_text("0\n")
    for folder in (project, project / "out", tmp_path):
        with closing(sqlite3.connect(folder / "results.db")) as database:
            database.executescript("create table best (loss); insert into best values (5)")
        with h5py.File(folder / "results.h5", "w") as file:
            file["loss"] = [5]
        pyarrow.parquet.write_table(pyarrow.table({"loss": [5]}), folder / "results.parquet")
    before = contents(tmp_path)
    run = run_script(project, FORWARD, COMPILED)
    assert run.status == 0, run.output
    assert contents(tmp_path) == before
    assert run.printed() == {"seen": [[6, 6, 2], [6, 6, 2], [7, 7, 4], [6, 6, 2]], "log": ["0", "1", "2"]}
    assert {"writing out/results.db", "writing logs/log"} <= set(run.script["withheld"])
    assert any("has no Landlock" in each for each in run.result["assumptions"]) != bool(landlock and has_landlock())


@pytest.mark.skipif(has_landlock() < 3, reason="needs the Landlock of Linux 6.2")
@pytest.mark.slow
def test_any_other_write_is_refused_and_the_figures_so_far_are_given(project, tmp_path):
    (tmp_path / "results").write_text("real")
    before = contents(tmp_path)
    ending = f"""
        import ctypes
        libc, path = ctypes.CDLL(None), {os.fsencode(tmp_path / "results")!r}
        returned = libc.truncate(path, 0), libc.unlink(path), libc.rename(path, path + b"2"), libc.mkdir(path + b"3")
        print(json.dumps({{"returned": returned}}))
        subprocess.run("echo 1 > {tmp_path}/results", shell=True, check=True)
    """
    run = run_script(project, TRAINS, ending)
    assert contents(tmp_path) == before and run.printed() == {"returned": [-1] * 4}
    assert (run.status, run.result["verdict"], run.script["optimizer_steps"]) == (3, "unknown", 3)
    assert "write-refused" in [finding["code"] for finding in run.result["findings"]]


@pytest.mark.slow
def test_datasets_and_tokenizers_work_in_folders_of_the_scripts_own(project, tmp_path):
    prepares = """
        import datasets, json, os, tokenizers
        open("rows.jsonl", "w").write('{"text": "a b"}\\n' * 8)
        rows = datasets.load_dataset("json", data_files="rows.jsonl", split="train", cache_dir="../cache")
        rows.map(lambda row: {"length": 2}, num_proc=2).save_to_disk(os.path.abspath("../saved"))
        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel())
        tokenizer.train(["rows.jsonl"]), tokenizer.save(os.path.abspath("../saved/tokenizer.json"))
        tokenizers.Tokenizer.from_file(os.path.abspath("../saved/tokenizer.json"))
        print(json.dumps({"lengths": sum(datasets.load_from_disk("../saved")["length"])}))
    """
    run = run_script(project, prepares, FORWARD)
    assert run.status == 0, run.output
    assert run.printed() == {"lengths": 16} and list(contents(tmp_path)) == [project]


USES_THE_HUB = """
    import inspect, huggingface_hub as hub
    api, called = hub.HfApi(), []
    for name, method in inspect.getmembers(api, callable):
        if not name.startswith("_") and not name.startswith("wait_") and name != "run_as_future":
            declared = inspect.signature(method).parameters.values()
            needed = [each for each in declared if each.default is each.empty and "VAR" not in each.kind.name]
            try:
                method(**{each.name: "me/model" for each in needed})
            except Exception:
                pass
    hub.pause_space("me/space"), api.unlike("me/model")
    for method in ("POST", "PUT", "PATCH", "DELETE"):
        try:
            hub.get_session().request(method, hub.constants.ENDPOINT + "/api/models/me/model/settings")
        except PermissionError:
            called.append(method)
    child = subprocess.run([sys.executable, "-c", "import huggingface_hub as hub; hub.create_repo('me/new')"])
    print(json.dumps({"refused": called, "child": child.returncode}))
"""


@pytest.mark.slow
def test_the_hub_gets_reading_requests_and_no_others(project, tmp_path, monkeypatch):
    requests = []

    class Hub(BaseHTTPRequestHandler):
        def answer(self):
            requests.append((self.command, self.path))
            self.send_error(404)

        do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = answer

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for name in [name for name in os.environ if name.startswith("HF_") or name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        monkeypatch.setenv("HF_TOKEN", "made-up-token")
        only_loopback = """
            import socket
            find = socket.getaddrinfo
            socket.getaddrinfo = lambda host, *rest: find(host, *rest) if host == "127.0.0.1" else 1 / 0
        """  # A few of the client's methods have hosts of their own.
        run = run_script(project, only_loopback, FORWARD, USES_THE_HUB)
        server.shutdown()
    assert run.printed() == {"refused": ["POST", "PUT", "PATCH", "DELETE"], "child": 1}
    assert ("GET", "/api/models/me/model") in requests
    assert [path for method, path in requests if method not in ("GET", "HEAD") and "paths-info" not in path] == []
    assert {"the hub's pause_space for me/space", "the hub's unlike for me/model"} <= set(run.script["withheld"])


@pytest.mark.slow
def test_git_sees_a_clean_tree_and_a_file_that_changes_outside_is_not_the_scripts(tmp_path):
    (folder := tmp_path / "code").mkdir()
    for name in (".gitignore", "data.txt", "code/log.txt"):
        (tmp_path / name).write_text("train.py\nlog.txt\n")
    for words in ("init", "add .", "-c user.name=a -c user.email=a@example.com commit -m a"):
        subprocess.run(["git", *words.split()], cwd=tmp_path, check=True, capture_output=True)
    checks = """
        assert subprocess.check_output(["git", "status", "--porcelain"]) == b""
        assert subprocess.run("git diff --quiet", shell=True).returncode == 0
    """
    done = threading.Event()

    def keep_logging():
        while not done.wait(0.05):
            os.utime(folder / "log.txt")

    threading.Thread(target=keep_logging).start()
    try:
        run = run_script(folder, FORWARD, checks)
    finally:
        done.set()
    assert (run.status, run.script["withheld"]) == (0, [])
