"""Sharing a trained model on the Hugging Face Hub."""

import hashlib
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from utils import folder
from utils.errors import UserError, require_extra, warn
from utils.flags.run_args import RunArgs, outward_flags
from utils.run import private
from utils.run.card import Card
from utils.scores import FLAWS


def repository(args: RunArgs, script: Path) -> str:
    """Where the model will go. What would stop the upload shows here, before training."""
    require_extra("hub", "huggingface_hub")
    from huggingface_hub import errors, get_token, utils, whoami

    if not get_token():
        raise UserError("--upload-model needs a Hugging Face login; run `hf auth login`, or set HF_TOKEN")
    private.check_script(script)
    name = folder.safe_name("-".join(private.without_paths([args.env_id, args.exp_name])))
    name = re.sub(r"[-.]{2,}", "-", f"{name}-seed{args.seed}")
    repo_id = f"{args.hf_entity}/{name}" if args.hf_entity else name  # the Hub puts a bare name under the user's
    if args.hf_public:
        keys = ", ".join(pair.partition("=")[0] for pair in args.env_kwargs)
        arguments = f", those of --env-kwargs too ({keys})" if keys else ""
        print(
            f"--hf-public: anyone will be able to read {repo_id}, with the model, the script, the logs, a video and "
            f"the value of every flag{arguments}"
        )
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
    if args.hf_entity and args.hf_entity.lower() not in map(str.lower, owners):  # a token may not show them all
        warn(f"the login shows {', '.join(owners)}, and not {args.hf_entity}, so the upload may fail; see --hf-entity")
    return repo_id


def _status(error: Exception) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _may_write(token: dict[str, Any]) -> bool:
    if (scopes := token.get("fineGrained", {}).get("scoped")) is not None:
        return any(re.fullmatch(r"repo\..*write", right) for scope in scopes for right in scope.get("permissions", ()))
    return token.get("role") != "read"


def _claim(api: Any, repo_id: str, variant: str, is_private: bool) -> Any:
    """The repository's address. The first variant has the plain name, and any other adds its digest.

    Nothing goes into a repository that is more open, or less, than was asked for.
    """
    owner, slash, name = repo_id.rpartition("/")
    for suffix in ("", f"-{variant}", f"-{variant}-{'private' if is_private else 'public'}"):
        candidate = owner + slash + name[: 96 - len(suffix)].rstrip(".-") + suffix  # a name has at most 96
        url = api.create_repo(candidate, private=is_private, exist_ok=True)
        info, is_empty = api.model_info(url.repo_id), set(api.list_repo_files(url.repo_id)) <= {".gitattributes"}
        if info.private == is_private and (is_empty or (info.card_data or {}).get("variant") == f"v{variant}"):
            return url
    raise UserError(f"{url.repo_id} is taken by something else")


def _contents(path: Path, script: Path) -> tuple[dict[str, bytes], dict[str, Any], dict[str, Any] | None]:
    """The files, from the model to the script; the model's flags; and its run's config, if it is the final one."""
    source, config = folder.folder_of(path), folder.config_beside(path)
    is_final = bool(config and (path.is_dir() or path.name == config["model"]))
    name = config["model"] if config and is_final else path.name
    for file in (source / name, *(source / own for own in (folder.CONFIG, folder.CHECKPOINT) if config)):
        if file.is_symlink():
            raise UserError(f"{file} is a link, and an upload follows none; put the file itself there")
    model, flags = private.model_without_paths(path)
    private.check_script(script)
    if not (config and is_final):
        return {name: model, script.name: script.read_bytes()}, flags, None

    own = {file.name: file for file in source.iterdir() if file.is_file() and not file.is_symlink()}
    shared = config | {"checksums": {name: [folder.checksum(model)]}, "scripts": [script.name]}
    files = {name: model, folder.CONFIG: folder.as_json(private.without_paths(shared))}
    files |= {log: private.log_without_paths(own[log]) for log in own if log.startswith("events.out.")}
    if folder.RESULTS in own:
        files[folder.RESULTS] = own[folder.RESULTS].read_bytes()
    hidden = set(config["steering"]) - {"total_timesteps"}
    flags = {key: value for key, value in config["args"].items() if key not in hidden}
    return files | {script.name: script.read_bytes()}, flags, config


def _can_be_repeated(run_dir: Path, config: dict[str, Any], script: Path) -> bool:
    """Whether one command with this script would train it again."""
    kept = [(run_dir / name).read_bytes() for name in config["scripts"] if (run_dir / name).exists()]
    return kept == [script.read_bytes()] and (run_dir / folder.RESULTS).exists() and not config["earlier_lengths"]


def upload(repo_id: str, path: Path, args: RunArgs, script: Path, results: dict[str, Any], video: Path | None) -> None:
    """Commit the model at `path`, a run folder or a model file, with all that describes it."""
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

    files, settings, config = _contents(path, script)
    model_name, *_, script_name = files
    described = files[script_name] + json.dumps(settings, sort_keys=True, default=str).encode()
    variant = hashlib.sha256(described + (b"" if config else files[model_name])).hexdigest()[:8]
    if video and not (video.is_symlink() or video.parent.is_symlink()):
        files["replay.mp4"] = video.read_bytes()
    flaws = [f" {key.replace('_', ' ').capitalize()}: {results[key]}." for key in FLAWS if key in results]
    card = Card(
        args,
        settings,
        results["eval_returns"],
        remark="".join(flaws),
        script=script_name,
        model="." if config else f"./{model_name}",
        can_be_repeated=bool(config and _can_be_repeated(folder.folder_of(path), config, script)),
        filmed="replay.mp4" in files,
        variant=variant,
    )

    api = HfApi()
    try:
        url = _claim(api, repo_id, variant, not args.hf_public)
        files["README.md"] = card.text(url.repo_id).encode()
        stale = [
            name
            for name in api.list_repo_files(url.repo_id)
            if name not in files and name.startswith(("events.out.", "replay.mp4", folder.RESULTS))
        ]
        operations = [*map(CommitOperationDelete, stale), *(CommitOperationAdd(*file) for file in files.items())]
        api.create_commit(url.repo_id, operations, commit_message=f"Upload {model_name}")  # type: ignore[arg-type]
    except Exception as error:
        wanted = [word for word in outward_flags(args) if word != "--track"]
        again = folder.command(script, "--evaluate", path, *wanted)
        raise UserError(f"the upload failed ({error}). Nothing is lost; to try again: {again}") from error
    with suppress(OSError):
        if config:
            (folder.folder_of(path) / folder.UPLOAD_OWED).unlink()
    print(f"uploaded to {url}, which is {'public' if args.hf_public else 'private'}")
