"""A hub model is one commit throughout a run and its resumes. The hub here is a server on this machine."""

import hashlib
import json
import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from support import ROOT, command, execute

OLD, NEW = "a" * 40, "b" * 40
# Its first call moves the branch, and refreshes the cache as another process would.
REWARD = """
from pathlib import Path
from huggingface_hub import hf_hub_download

def moves(completion_ids, **_):
    Path({main!r}).write_text({new!r})
    hf_hub_download("own/tiny", "config.json")
    return [sum(ids) % 7 for ids in completion_ids]
"""
RUNS = """
import json, runpy, sys
from pathlib import Path

hub, words = Path(sys.argv[1]), sys.argv[2:]
run = Path(words[words.index("--output-dir") + 1])

def theta(*more):
    sys.argv = [*words, *more]
    runpy.run_path(words[0], run_name="__main__")
    print("THETA", json.loads((run / "model/config.json").read_text())["rope_parameters"]["rope_theta"])

theta("--steps", "1")
theta("--steps", "2", "--resume")
(hub / "gated").touch()
for missing in hub.parent.glob("cache/*/.no_exist/*/adapter_config.json"):  # the cache's note that there is none
    missing.unlink()
theta("--steps", "3", "--resume")
(hub / "gated").unlink()
words += ["--config", str(run), "--output-dir", str(run := hub.parent / "again")]
theta("--steps", "1")
"""
# From its first call on, the server notes each request.
WATCHING = """
from pathlib import Path

def watches(completion_ids, **_):
    Path({requests!r}).touch()
    return [sum(ids) % 7 for ids in completion_ids]
"""


@pytest.fixture
def hub(model, tmp_path):
    """The folder that the server reads, and the variables that lead to it."""
    root = tmp_path / "hub"
    for commit, theta in (OLD, 100.0), (NEW, 10_000.0):
        path = Path(shutil.copytree(model(), root / commit), "config.json")
        config = json.loads(path.read_text())
        path.write_text(json.dumps(config | {"rope_parameters": config["rope_parameters"] | {"rope_theta": theta}}))
    (root / OLD / "LICENSE").write_text("free")
    (root / "main").write_text(OLD)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if (root / "requests").exists():
                (root / "requests").write_text(self.path)
            revision, _, name = self.path.partition("/resolve/")[2].partition("/")
            commit = (root / "main").read_text() if revision in ("main", "") else revision
            status, error, body = 404, "EntryNotFound", b""
            if (root / "gated").exists() and name:
                status, error = 401, "GatedRepo"
            elif "/tree/" in self.path:
                files = [
                    {"type": "file", "path": x.name, "size": x.stat().st_size, "oid": "0"} for x in root.glob("a*/*")
                ]
                status, error, body = 200, "", json.dumps(files if "chat_templates" not in self.path else []).encode()
            elif (root / commit / name).is_file():
                status, error, body = 200, "", (root / commit / name).read_bytes()
            self.send_response(status)
            headers = {"X-Repo-Commit": commit, "X-Error-Code": error, "ETag": hashlib.sha1(body).hexdigest()}
            for header, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(header, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {"HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "0", "NO_PROXY": "*"}
        yield root, env | {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        server.shutdown()


@pytest.mark.slow
def test_a_run_keeps_its_commit_when_the_branch_moves_and_loads_from_the_cache_without_a_token(hub, light, tmp_path):
    root, env = hub
    (tmp_path / "mover.py").write_text(REWARD.format(main=str(root / "main"), new=NEW))
    flags = light("grpo", model="own/tiny", reward=f"{tmp_path}/mover.py:moves")
    result = execute([sys.executable, "-c", RUNS, root, *command("grpo", **flags)], env, cwd=ROOT)
    assert result.stdout.count("THETA 100.0\n") == 4, result.stderr[-3000:]
    assert (tmp_path / "cache/models--own--tiny/refs/main").read_text() == NEW
    assert json.loads(Path(flags["output_dir"], "config.json").read_text())["commits"] == {"own/tiny": OLD}


@pytest.mark.slow
def test_an_export_asks_the_hub_for_nothing(hub, light, tmp_path):
    root, env = hub
    (tmp_path / "watcher.py").write_text(WATCHING.format(requests=str(root / "requests")))
    flags = light("grpo", model="own/tiny", reward=f"{tmp_path}/watcher.py:watches", lora_rank=2, merge_lora=True)
    result = execute([sys.executable, *command("grpo", **flags)], env, cwd=ROOT)
    assert result.returncode == 0 and (root / "requests").read_text() == "", result.stderr[-3000:]
    assert Path(flags["output_dir"], "model/LICENSE").read_text() == "free"
