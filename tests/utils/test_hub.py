"""Uploads, by the real huggingface_hub, to a small server on loopback."""

import base64
import json
import os
import shlex
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import yaml
from driving import PENDULUM_DATA, ROOT, SAC, SHORT, TD3, edited_copy, last_json, model_path, results, run, weights

pytestmark = pytest.mark.slow
BRIEF = "--env-kwargs max_episode_steps=2"  # drawing the video is slow
UNFILMED = "--env-id plants:Dial-v0 --hidden-sizes 8 --total-timesteps 110"  # it has no picture


class Hub(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, content, status=200):
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        if "whoami" in self.path:
            return self.reply({"name": "lab", "auth": {"accessToken": self.server.token}}, self.server.whoami_status)
        repo = "/".join(self.path.partition("?")[0].split("/")[3:5])
        files = self.server.repos[repo]
        if "/tree/" in self.path:
            return self.reply([{"type": "file", "path": name, "size": 1, "oid": "0"} for name in files])
        card = yaml.safe_load(files["README.md"].decode().split("---\n")[1]) if "README.md" in files else None
        self.reply({"id": repo, "cardData": card, "private": self.server.private[repo]})

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path.endswith("/repos/create"):
            request = json.loads(body)
            self.server.repo = repo = f"{request.get('organization') or 'lab'}/{request['name']}"
            status = 409 if repo in self.server.repos else 200
            self.server.files = self.server.repos.setdefault(repo, {})
            self.server.private.setdefault(repo, request.get("visibility") == "private" or bool(request.get("private")))
            return self.reply({"url": f"{self.server.url}/{repo}"}, status)
        if "preupload" in self.path:
            files = json.loads(body)["files"]
            return self.reply({"files": [file | {"uploadMode": "regular", "shouldIgnore": False} for file in files]})
        if "/commit/" not in self.path:
            return self.reply({})
        if self.server.refuses:
            return self.reply({"error": "storage is full"}, 403)
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                self.server.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del self.server.files[line["value"]["path"]]
        self.reply({"commitUrl": f"{self.server.url}/{self.server.repo}/commit/0", "commitOid": "0" * 40})


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.url, server.files, server.refuses = f"http://127.0.0.1:{server.server_port}", {}, False
        server.private = {}
        server.repos, server.token, server.whoami_status = {}, {"role": "write"}, 200
        server.env = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
        server.env |= {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "hf"), "HF_TOKEN": "token", "NO_PROXY": "*"}
        server.env |= {"HF_HUB_DISABLE_TELEMETRY": "1"}
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("script", SHORT)
def test_the_upload_holds_all_that_is_needed_to_play_the_model(script, hub):
    run(script, SHORT[script], BRIEF, "--upload-model --run-dir run --exp-name", ["<b>mine</b>|x"], env=hub.env)
    (log,) = Path("run").glob("events.*")
    names = {model_path("run").name, f"{script}.py", log.name, "config.json", "results.json", "replay.mp4", "README.md"}
    assert hub.files.keys() == names and hub.repo.startswith("lab/") and hub.private[hub.repo]

    _, header, card = hub.files["README.md"].decode().split("---\n", 2)
    score = yaml.safe_load(header)["model-index"][0]["results"][0]["metrics"][0]["value"]
    assert score.startswith(f"{results('run')['mean_return']:.2f}") and score in card
    assert all(line.startswith("    ") for line in card.splitlines() if "<b>" in line)

    assert f"--local-dir {hub.repo.removeprefix('lab/')}" in card and b"/tmp/" not in b"".join(hub.files.values())
    Path("download").mkdir()
    shutil.copy(PENDULUM_DATA, "download")
    for name, content in hub.files.items():
        Path("download", name).write_bytes(content)
    play, train = (shlex.split(line)[1:] for line in card.splitlines() if line.startswith("    python"))
    assert last_json(run(Path(play[0]), play[1:], cwd="download"))["returns"] == results("run")["eval_returns"]
    run(Path(train[0]), train[1:], "--run-dir again", cwd="download")
    assert weights("download/again") == weights("run")


def test_a_failed_upload_loses_nothing_and_can_be_repeated(hub):
    hub.refuses = True
    flags = SHORT[TD3], UNFILMED, "--upload-model --hf-entity team --run-dir run"
    said = run(TD3, *flags, env=hub.env, code=1).splitlines()[-1]
    assert "storage is full" in said and results("run")
    hub.refuses = False
    _, script, *flags = shlex.split(said.partition("to try again: ")[2])
    run(Path(script), flags, env=hub.env)
    assert hub.files[model_path("run").name] == model_path("run").read_bytes() and hub.repo.startswith("team/")


def test_a_missing_login_is_reported_before_training(hub):
    del hub.env["HF_TOKEN"]
    assert "hf auth login" in run(TD3, SHORT[TD3], "--upload-model", env=hub.env, code=1)
    assert not Path("runs").exists()


def test_variants_get_a_repository_each_and_a_repeat_replaces_its_own(hub):
    for run_dir, tau in (("a", 0.1), ("b", 0.2), ("a2", 0.1), ("b2", 0.2)):
        run(TD3, SHORT[TD3], UNFILMED, f"--upload-model --tau {tau} --run-dir {run_dir}", env=hub.env)
    run(TD3, "--evaluate b2 --upload-model", env=hub.env)
    plain, other = hub.repos
    assert plain == f"lab/plants-Dial-v0-{TD3}-seed1" and other.startswith(f"{plain}-")
    for files, run_dir in zip(hub.repos.values(), ("a2", "b2"), strict=True):
        config = json.loads(Path(run_dir, "config.json").read_text())
        config["module_files"] = {name: Path(file).name for name, file in config["module_files"].items()}
        assert json.loads(files["config.json"]) == config
        assert [name for name in files if "events" in name] == [log.name for log in Path(run_dir).glob("events.*")]


def test_a_rate_limit_on_the_login_check_stops_no_run(hub):
    hub.whoami_status = 429
    assert "did not confirm" in run(TD3, SHORT[TD3], UNFILMED, "--upload-model --run-dir run", env=hub.env)
    assert hub.files[model_path("run").name] == model_path("run").read_bytes()


@pytest.mark.parametrize(
    ("token", "status", "said"),
    [
        ({"role": "read"}, 200, "only reads"),
        (
            {"role": "fineGrained", "fineGrained": {"scoped": [{"permissions": ["repo.content.read"]}]}},
            200,
            "only reads",
        ),
        ({}, 401, "hf auth login"),
    ],
)
def test_a_token_that_cannot_upload_is_refused_before_training(token, status, said, hub):
    hub.token, hub.whoami_status = token, status
    assert said in run(TD3, SHORT[TD3], "--upload-model", env=hub.env, code=1) and not Path("runs").exists()


def test_nothing_stored_tracks_or_uploads(hub):
    run(TD3, SHORT[TD3], UNFILMED, "--upload-model --track --run-dir run", env=hub.env)
    uploaded, tracked = dict(hub.files), list(Path("wandb").glob("offline-run*"))
    run(TD3, "--resume --run-dir run --total-timesteps 310", env=hub.env)
    assert results("run")["global_step"] == 310 and hub.files == uploaded
    assert list(Path("wandb").glob("offline-run*")) == tracked != []


def test_the_printed_resume_command_carries_the_upload(hub):
    Path("jam").write_text("raise 150")
    flags = "--env-id plants:Dial-v0 --upload-model --hf-public --hf-entity team --run-dir run"
    said = run(TD3, SHORT[TD3], flags, env=hub.env, code=1)
    assert "--resume --run-dir run --upload-model --hf-public --hf-entity team" in said


def test_a_public_upload_is_announced_and_a_private_one_never_joins_it(hub):
    said = run(TD3, SHORT[TD3], UNFILMED, BRIEF, "--upload-model --hf-public --run-dir run", env=hub.env)
    assert "anyone" in said.partition("training in")[0] and "max_episode_steps" in said.partition("training in")[0]
    run(TD3, "--evaluate run --upload-model", env=hub.env)
    assert list(hub.private.values()) == [False, True] and all(hub.repos.values())


@pytest.mark.parametrize("script", [TD3, SAC])
def test_no_upload_holds_an_absolute_path_or_a_linked_file(script, hub):
    dial = "--env-id plants:Dial-v0 --hidden-sizes 8 --run-dir run --env-kwargs", ["note=/home/ada l/plant_a.ini"]
    run(script, SHORT[script], *dial)
    Path("secret").write_text("hunter2")
    Path("run/events.out.tfevents.0").symlink_to("../secret")
    Path("run/results.json").unlink()
    Path("run/results.json").symlink_to("../secret")
    run(script, "--evaluate run --upload-model", env=hub.env)
    everything = b"".join(hub.files.values())
    assert b"ada l" not in everything and b"hunter2" not in everything and b"note=plant_a.ini" in everything
    Path("download").mkdir()
    for name, content in hub.files.items():
        Path("download", name).write_bytes(content)
    assert last_json(run(script, "--evaluate download")) == last_json(run(script, "--evaluate run"))


def test_a_script_with_an_absolute_path_is_refused_before_training(hub):
    mine = edited_copy(TD3, "mine.py", ("class State(", 'DATA = "/home/ada/plant.ini"\n\n\nclass State('))
    assert "/home/ada/plant.ini" in run(mine, SHORT[TD3], "--upload-model", env=hub.env, code=1)
    assert not Path("runs").exists()


def test_a_card_has_the_flags_of_its_model(hub):
    run(TD3, SHORT[TD3], UNFILMED, "--tau 0.25 --run-dir run")
    run(TD3, "--evaluate run --upload-model --tau 0.75 --env-kwargs zero=3", env=hub.env)
    play, train = (line for line in hub.files["README.md"].decode().splitlines() if line.startswith("    python"))
    assert "zero=3" in play and "zero=3" not in train and "--tau 0.25" in train and "0.75" not in train


def test_a_launch_repeats_an_upload_that_failed(hub):
    hub.refuses, launcher = True, Path("launch.py")
    launcher.write_text("from onefile_tools.launch import main\nmain()")
    flags = ROOT / f"{TD3}.py", "--seeds 1 --out runs --", "--hidden-sizes 8 --total-timesteps 9 --upload-model"
    flags = flags[0], "--env-ids plants:Dial-v0", *flags[1:]
    run(launcher, *flags, env=hub.env, code=1, cold=True)
    hub.refuses = False
    run(launcher, *flags, env=hub.env, cold=True)
    (run_dir,) = (path.parent for path in Path("runs").rglob("results*.json"))
    assert hub.files[model_path(run_dir).name] == model_path(run_dir).read_bytes()
