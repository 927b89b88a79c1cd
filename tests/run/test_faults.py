"""No run is lost: real signals, real dead ranks, real failed writes."""

import json
import os
import pickle
import resource
import select
import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import pytest
from processes import as_main, as_torchrun, die_before_publishing, fork
from support import ENV, ROOT, assert_same_gradient, assert_same_run, command, function, torchrun

from benchmark.lab.measure import free_port
from benchmark.lab.runs import gradient, metrics, rollouts, train, weights
from benchmark.lib import tiny
from benchmark.lib.files import read_jsonl, write_jsonl
from common import Tokenizer
from common.errors import UserError
from common.run import checkpoints, files


@pytest.fixture
def flags(small):
    return small("ppo", steps=6, save_every=2, keep_checkpoints=2, reward=function("fails"), resume=True)


@pytest.fixture(scope="module")
def unbroken(small):
    return train("ppo", **small("ppo", steps=6, save_every=2, keep_checkpoints=2, reward=function("fails")))


def saved(folder):
    return sorted(int(path.name[5:]) for path in Path(folder, "checkpoints").glob("step-*"))


@pytest.mark.parametrize(
    ("name", "code", "last"), [("SIGKILL", -9, 2), ("SIGTERM", 143, 3), ("SIGINT", 130, 3), ("SIGHUP", 129, 3)]
)
@pytest.mark.slow
def test_a_signal_in_a_step(flags, unbroken, tmp_path, name, code, last):
    first = flags | {"save_every": 2 if name == "SIGKILL" else 0}
    result = fork(partial(as_main, command("ppo", **first)), env={"FAULT": f"{name} {tmp_path}/sent"})
    assert result.returncode == code
    assert "Traceback" not in result.stderr
    assert saved(flags["output_dir"]) == [last]
    assert_same_run(train("ppo", **flags), unbroken, 6)


def test_sigkill_during_a_save(flags, unbroken):
    result = fork(partial(die_before_publishing, "step-000004"), partial(as_main, command("ppo", **flags)))
    assert result.returncode == -signal.SIGKILL
    draft = Path(flags["output_dir"], "checkpoints", ".step-000004.partial")
    assert any(draft.glob("*.distcp")) and saved(flags["output_dir"]) == [2]
    assert_same_run(train("ppo", **flags), unbroken, 6)
    assert sorted(os.listdir(draft.parent)) == ["step-000004", "step-000006"]


def test_a_write_that_fails_keeps_the_last_checkpoint(flags, unbroken):
    flags["keep_checkpoints"] = 1
    train("ppo", **flags | {"steps": 2})
    limit = (100_000, 100_000)  # bytes in one file: enough for the logs, but not for a checkpoint
    result = fork(partial(resource.setrlimit, resource.RLIMIT_FSIZE, limit), partial(as_main, command("ppo", **flags)))
    assert result.returncode == 1
    assert "Cannot write" in result.stderr and "disk is full" in result.stderr and "Traceback" not in result.stderr
    assert saved(flags["output_dir"]) == [2]
    assert_same_run(train("ppo", **flags), unbroken, 6)
    assert saved(flags["output_dir"]) == [6]


@pytest.mark.slow
def test_torchrun_restarts_after_a_dead_rank(flags, unbroken, tmp_path):
    options = ["--nproc-per-node", "2", "--standalone", "--local-addr=127.0.0.1", "--max-restarts", "1"]
    result = fork(partial(as_torchrun, options, command("ppo", **flags)), env={"FAULT": f"SIGKILL {tmp_path}/sent"})
    assert result.returncode == 0, result.stderr[-3000:]
    assert "Resuming after step 2" in result.stdout
    assert [row["step"] for row in metrics(flags["output_dir"])] == [1, 2, 3, 4, 5, 6]
    assert rollouts(flags["output_dir"]) == rollouts(unbroken)
    assert_same_gradient(weights(flags["output_dir"], 6), weights(unbroken, 6), 2e-3)


@pytest.mark.slow
def test_sigterm_to_torchrun_saves_on_all_ranks(flags):
    words = [*torchrun(2), *command("ppo", **flags | {"steps": 10_000, "save_every": 0, "parallel": "fsdp"})]
    process = subprocess.Popen(words, env=ENV, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
    journal = Path(flags["output_dir"], "metrics.jsonl")
    while process.poll() is None and not journal.exists():
        time.sleep(0.05)
    with pytest.raises(UserError, match="still writing"):
        train("ppo", **flags)
    process.terminate()
    assert "To continue, add --resume" in process.communicate(timeout=60)[0]
    assert saved(flags["output_dir"]) == [read_jsonl(journal)[-1]["step"]]


@pytest.mark.slow
def test_two_nodes_shard_within_and_replicate_across(small):
    flags, port = small("grpo", parallel="fsdp", shard_size=2), str(free_port())
    shared = ["--nproc-per-node", "2", "--nnodes", "2", "--master-addr", "127.0.0.1", "--master-port", port]
    nodes = [partial(as_torchrun, [*shared, "--node-rank", node], command("grpo", **flags)) for node in "01"]
    with ThreadPoolExecutor() as threads:
        for result in threads.map(fork, nodes):
            assert result.returncode == 0, result.stderr[-3000:]
    single = train("grpo", **small("grpo"))
    assert rollouts(flags["output_dir"]) == rollouts(single)
    assert_same_gradient(gradient(flags["output_dir"], 1), gradient(single, 1))


@pytest.mark.parametrize(
    ("options", "message", "own_code"),
    [
        ({"reward": function("raises_on_last_rank")}, "raises_on_last_rank raised KeyError", True),
        ({"answer_column": "gold"}, "line 1: there is no column 'gold'", False),
        ({"loss_type": "best"}, "best", False),
    ],
    ids=["one rank's reward", "a column", "a flag"],
)
def test_bad_input_on_two_ranks_gives_one_message(small, options, message, own_code):
    result = fork(partial(as_main, command("grpo", **small("grpo", **options))), ranks=2)
    assert result.returncode != 0
    assert result.stderr.count(message) == 1
    assert ('{}["missing_key"]' in result.stderr) == own_code
    assert f'File "{ROOT}/common' not in result.stderr and f'File "{ROOT}/grpo.py' not in result.stderr


@pytest.fixture
def copied(flags, unbroken):
    return Path(shutil.copytree(unbroken, flags["output_dir"]))


def test_a_damaged_checkpoint_is_passed_over(flags, copied, unbroken, capsys):
    assert saved(copied) == [4, 6]
    os.truncate(next(copied.glob("checkpoints/step-000006/*.distcp")), 1000)
    with (copied / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "lo')
    assert_same_run(train("ppo", **flags), unbroken, 6)
    assert "damaged" in capsys.readouterr().out


def test_zeroed_weights_are_passed_over(flags, copied, unbroken, capsys):
    with next(copied.glob("checkpoints/step-000006/*.distcp")).open("r+b") as file:
        file.seek(9000)
        file.write(bytes(4096))
    assert_same_run(train("ppo", **flags), unbroken, 6)
    assert "Resuming after step 4" in capsys.readouterr().out


def test_a_changed_digit_in_the_state_is_passed_over(flags, copied, unbroken):
    state = copied / "checkpoints/step-000006/state.json"
    state.write_text(state.read_text().replace('"step": 6', '"step": 2'))
    assert_same_run(train("ppo", **flags), unbroken, 6)


def remove_checksums(folder):
    state = json.loads((folder / "state.json").read_text())
    (folder / "state.json").write_text(json.dumps({key: x for key, x in state.items() if "checksum" not in key}))


def test_a_garbled_index_without_a_checksum_is_named(flags, copied):
    remove_checksums(folder := copied / "checkpoints/step-000006")
    (folder / ".metadata").write_bytes(b"\x80\x04K\x01K\x02R.".ljust((folder / ".metadata").stat().st_size))
    with pytest.raises(UserError, match="step-000006: its .metadata is unreadable"):
        train("ppo", **flags)


def test_a_resume_keeps_earlier_flags_and_the_whole_lines_of_a_cut_journal(flags, copied):
    os.truncate(copied / "metrics.jsonl", (copied / "metrics.jsonl").stat().st_size - 9)
    for steps in (7, 8):
        train("ppo", **flags | {"steps": steps, "learning_rate": 0.5})
    assert [row["step"] for row in metrics(copied)] == [1, 2, 3, 4, 5, 7, 8]
    assert json.loads((copied / "config.json").read_text())["earlier"] == [
        {"until_step": 6, "flags": {"steps": 6, "learning_rate": 3e-3}},
        {"until_step": 7, "flags": {"steps": 7}},
    ]


def test_a_full_disk_while_the_tokenizer_is_written():
    with pytest.raises(UserError, match="Cannot write model: No space left"), files.writing(Path("model")):
        tiny.make_tokenizer().backend_tokenizer.save("/dev/full")


def signal_in_the_token_loop(step):
    """On the last rank alone."""
    stops = Tokenizer.stops

    def signalling(tokenizer, episode):
        if episode.seed[1] == step and os.environ["RANK"] == "1":
            os.kill(os.getpid(), signal.SIGTERM)
        return stops(tokenizer, episode)

    Tokenizer.stops = signalling


@pytest.mark.slow
def test_sigterm_during_sampling_saves_the_step_before_on_all_ranks(flags, unbroken):
    words = command("ppo", **flags | {"save_every": 0, "parallel": "fsdp"})
    result = fork(partial(signal_in_the_token_loop, 4), partial(as_main, words), ranks=2)
    assert result.returncode == 143 and saved(flags["output_dir"]) == [3], result.stderr[-3000:]
    assert rollouts(train("ppo", **flags)) == rollouts(unbroken)


def test_a_checkpoint_cannot_run_code(flags, copied, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    metadata = copied / "checkpoints/step-000006/.metadata"
    metadata.write_bytes(pickle.dumps(Payload()).ljust(metadata.stat().st_size))
    remove_checksums(metadata.parent)
    with pytest.raises(UserError, match="mkdir"):
        train("ppo", **flags)
    assert not (tmp_path / "ran").exists()


def test_a_model_cannot_run_code_unless_asked(small, model, tmp_path):
    folder = Path(shutil.copytree(model(), tmp_path / "custom"))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}})
    )
    (folder / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(UserError, match="--trust-remote-code"):
        train("grpo", **small("grpo", model=str(folder)))
    assert not (tmp_path / "ran").exists()


def test_an_earlier_run_is_never_changed_by_a_refused_one(flags, copied, model, data, tmp_path):
    before = {path: path.read_bytes() for path in copied.rglob("*") if path.is_file()}
    other_data = write_jsonl(tmp_path / "other.jsonl", read_jsonl(data["text"])[1:])
    for script, change, message in [
        ("ppo", {"resume": False}, "holds an earlier run"),
        ("ppo", {"dataset": other_data}, "--dataset"),
        ("ppo", {"system_prompt": "be brief"}, "the prompts made from them"),
        ("ppo", {"model": model("llama", 1)}, "--model"),
        ("ppo", {"lora_rank": 2}, "--lora-rank was 0"),
        ("ppo", {"steps": 5}, "has finished 6 steps"),
        ("rloo", {}, "the script was ppo"),
    ]:
        with pytest.raises(UserError, match=message):
            train(script, **flags | change)
    assert before == {path: path.read_bytes() for path in copied.rglob("*") if path.is_file()}


def test_a_finished_run_gets_its_export_back_and_its_files_may_move(flags, copied, unbroken, tmp_path):
    shutil.rmtree(copied / "model")
    moved = {
        "model": str(shutil.copytree(flags["model"], tmp_path / "m")),
        "dataset": str(shutil.copy(flags["dataset"], tmp_path)),
    }
    train("ppo", **flags | moved)
    assert (copied / "model/model.safetensors").read_bytes() == (unbroken / "model/model.safetensors").read_bytes()


def test_a_newer_format_is_refused(flags, copied):
    path = copied / "checkpoints/step-000006/state.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    with pytest.raises(UserError, match="format version 99"):
        train("ppo", **flags)


def test_a_finished_run_without_its_checkpoints_is_not_started_over(flags, copied, unbroken):
    shutil.rmtree(copied / "checkpoints")
    with pytest.raises(UserError, match="finished run"):
        train("ppo", **flags)
    assert metrics(copied) == metrics(unbroken)


def test_a_template_that_writes_the_time_does_not_prevent_a_resume(small, tmp_path):
    clock = tiny.make_tokenizer("{{ strftime_now('%f') }}" + tiny.TEMPLATE)
    flags = small("grpo", model=tiny.build("llama", tmp_path, tokenizer=clock), resume=True)
    train("grpo", **flags)
    assert len(metrics(train("grpo", **flags | {"steps": 3}))) == 3


@pytest.mark.slow
@pytest.mark.parametrize("how", ["a closed terminal", "a closed pipe"])
def test_a_run_that_loses_its_output_saves_its_last_step(flags, how):
    ours, theirs = os.openpty() if "terminal" in how else os.pipe()
    words = [*torchrun(1), *command("ppo", **flags | {"steps": 10_000, "save_every": 0})]
    process = subprocess.Popen(words, env=ENV, stdin=subprocess.DEVNULL, stdout=theirs, stderr=theirs)
    os.close(theirs)
    journal = Path(flags["output_dir"], "metrics.jsonl")
    while process.poll() is None and not journal.exists():
        if select.select([ours], [], [], 0.05)[0]:
            os.read(ours, 2**16)
    if "terminal" in how:
        process.send_signal(signal.SIGHUP)
    os.close(ours)
    assert process.wait(timeout=60) != 0
    assert saved(flags["output_dir"]) == [read_jsonl(journal)[-1]["step"]]


def test_saving_reads_each_file_back_only_once(light, monkeypatch):
    monkeypatch.setattr(checkpoints, "_checksum", read := Mock(side_effect=checkpoints._checksum))
    train("grpo", **light("grpo", steps=3, save_every=1, keep_checkpoints=2))
    assert sum(call.args[0].suffix == ".distcp" for call in read.call_args_list) == 3
