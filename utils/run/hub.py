"""Sharing a trained model on the Hugging Face Hub."""

import dataclasses
import hashlib
import json
import re
import shlex
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any

from utils import folder
from utils.errors import UserError, require_extra, warn
from utils.models import model_bytes
from utils.ranges import flag
from utils.run.events import markdown_table, markdown_text
from utils.run_flags import STEERING_FLAGS, run_flags


def repository(args: Any) -> str:
    """Where the model will go. Checks the login, so that one that cannot upload shows before training."""
    require_extra("hub", "huggingface_hub")
    from huggingface_hub import errors, get_token, utils, whoami

    flags = run_flags(args)
    if not flags.eval_episodes:
        raise UserError("--upload-model publishes a score, and --eval-episodes is 0")
    if not get_token():
        raise UserError("--upload-model needs a Hugging Face login; run `hf auth login`, or set HF_TOKEN")
    name = re.sub(r"[-.]{2,}", "-", folder.safe_name(f"{args.env_id}-{flags.exp_name}") + f"-seed{flags.seed}")
    repo_id = f"{flags.hf_entity}/{name}" if flags.hf_entity else name  # the Hub puts a bare name under the user's
    try:
        utils.validate_repo_id(repo_id)
        account = whoami()
    except Exception as error:  # the Hub's errors and its HTTP library's share no narrower base
        if isinstance(error, errors.HFValidationError) or _status(error) in (401, 403):
            raise UserError(
                f"--upload-model cannot use the Hub ({error}); check `hf auth login` and --hf-entity"
            ) from error
        warn(f"the Hub did not confirm the login ({error}); going on, since an upload can be repeated")
        return repo_id
    if not _may_write(account.get("auth", {}).get("accessToken") or {}):
        raise UserError("--upload-model needs a token that may write, and this one only reads; run `hf auth login`")
    owners = [account["name"], *(org["name"] for org in account.get("orgs", ()))]
    if flags.hf_entity and flags.hf_entity.lower() not in map(str.lower, owners):  # a token may not show them all
        warn(f"the login shows {', '.join(owners)}, and not {flags.hf_entity}, so the upload may fail; see --hf-entity")
    return repo_id


def _status(error: Exception) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _may_write(token: dict[str, Any]) -> bool:
    if (scopes := token.get("fineGrained", {}).get("scoped")) is not None:
        return any(re.fullmatch(r"repo\..*write", right) for scope in scopes for right in scope.get("permissions", ()))
    return token.get("role") != "read"


def _variant(settings: dict[str, Any], script: Path) -> str:
    learnt = {name: value for name, value in settings.items() if name not in STEERING_FLAGS - {"total_timesteps"}}
    return hashlib.sha256(script.read_bytes() + json.dumps(learnt, sort_keys=True, default=str).encode()).hexdigest()[
        :8
    ]


def _claim(api: Any, repo_id: str, variant: str) -> Any:
    """The repository's address. The first variant has the plain name, and any other adds its digest."""
    try:
        return api.create_repo(repo_id)
    except Exception as error:
        if _status(error) != 409:
            raise
    url = api.create_repo(repo_id, exist_ok=True)
    card = api.model_info(url.repo_id).card_data
    if card and card.get("variant") == f"v{variant}":
        return url
    owner, name = url.repo_id.split("/")
    return api.create_repo(f"{owner}/{name[:87].rstrip('.-')}-{variant}", exist_ok=True)  # a name has at most 96


def upload(repo_id: str, path: Path, args: Any, script: Path, returns: list[float], video: Path | None) -> None:
    """Commit the model at `path`, a run folder or a model file, with all that describes it."""
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

    flags, source, config = run_flags(args), folder.folder_of(path), folder.config_beside(path)
    if config and not (path.is_dir() or path.name == config["model"]):
        config = None  # an earlier model, which the run's results do not describe
    files: dict[str, Path | bytes] = {config["model"] if config else path.name: model_bytes(path)}
    if config:
        names = [folder.CONFIG, folder.RESULTS, *config["scripts"], *(log.name for log in source.glob("events.out.*"))]
        files |= {name: source / name for name in names if (source / name).exists()}
    else:
        files[script.name] = script
    if video:
        files["replay.mp4"] = video
    script_name = config["scripts"][-1] if config else script.name
    kept_script = source / script_name if config and (source / script_name).exists() else script
    variant = _variant(config["args"] if config else dataclasses.asdict(args), kept_script)

    api = HfApi()
    try:
        url = _claim(api, repo_id, variant)
        repo_id = url.repo_id
        files["README.md"] = model_card(repo_id, args, script_name, returns, video is not None, variant).encode()
        stale = [
            name
            for name in api.list_repo_files(repo_id)
            if name not in files and name.startswith(("events.out.", "replay.mp4", folder.RESULTS))
        ]
        operations = [*map(CommitOperationDelete, stale), *(CommitOperationAdd(*file) for file in files.items())]
        api.create_commit(repo_id, operations, commit_message=f"Upload {flags.exp_name} on {args.env_id}")  # type: ignore[arg-type]
    except Exception as error:
        entity = ["--hf-entity", flags.hf_entity] if flags.hf_entity else []
        again = folder.command(script, "--evaluate", path, "--upload-model", *entity)
        raise UserError(f"the upload failed ({error}). Nothing is lost; to try again: {again}") from error
    print(f"uploaded to {url}")


def model_card(repo_id: str, args: Any, script_name: str, returns: list[float], filmed: bool, variant: str) -> str:
    from huggingface_hub import EvalResult, ModelCardData

    flags, score = run_flags(args), f"{fmean(returns):.2f} +/- {pstdev(returns):.2f}"
    result = EvalResult("reinforcement-learning", args.env_id, args.env_id, "mean_reward", score)
    tags = [args.env_id, "reinforcement-learning", "deep-reinforcement-learning", "onefile-rl"]
    header = ModelCardData(model_name=flags.exp_name, tags=tags, eval_results=[result], library_name="onefile-rl")
    header["variant"] = f"v{variant}"  # with a letter, so that no YAML reader takes it for a number

    hidden = STEERING_FLAGS - {"total_timesteps"}
    settings = {name: value for name, value in dataclasses.asdict(args).items() if name not in hidden}
    train = ["python", script_name]
    for name, value in settings.items():
        if name in ("env_id", "seed") or value != getattr(type(args), name, None):
            train += [flag(name), *map(str, value if isinstance(value, tuple) else [value])]
    play = ["python", script_name, "--evaluate", ".", "--env-id", args.env_id]

    def code(*commands: list[str]) -> str:  # indented, since text cannot close such a block
        return "\n".join("    " + line for command in commands for line in shlex.join(command).splitlines())

    sections = [
        f"---\n{header.to_yaml()}\n---",
        f"# {markdown_text(flags.exp_name)} on {markdown_text(args.env_id)}",
        f"Trained with onefile-rl. Return over {len(returns)} greedy episodes: **{score}**.",
        '<video controls src="replay.mp4"></video>' if filmed else "",
        "## Play it",
        code(["hf", "download", repo_id, "--local-dir", "."], play),
        "## Train it again",
        code(train),
        "## Settings",
        markdown_table(settings),
    ]
    return "\n\n".join(filter(None, sections)) + "\n"
