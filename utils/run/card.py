"""The card of an uploaded model. It describes the flags that the model was trained with."""

import dataclasses
import shlex
from statistics import fmean, pstdev
from typing import Any

from utils.events import markdown_table, markdown_text
from utils.flags.run_args import RunArgs, as_json, defaults_of, model_flags
from utils.ranges import flag
from utils.run.private import without_paths


@dataclasses.dataclass
class Card:
    args: RunArgs  # as it was played
    settings: dict[str, Any]  # as it was trained
    returns: list[float]
    remark: str  # on the evaluation
    script: str
    model: str  # what --evaluate is given
    can_be_repeated: bool
    filmed: bool
    variant: str

    def text(self, repo_id: str) -> str:
        from huggingface_hub import EvalResult, ModelCardData

        played, settings = without_paths(model_flags(self.args)), without_paths(self.settings)
        name, env_id = played["exp_name"], played["env_id"]
        score = f"{fmean(self.returns):.2f} +/- {pstdev(self.returns):.2f}"
        result = EvalResult("reinforcement-learning", env_id, env_id, "mean_reward", score)
        tags = [env_id, "reinforcement-learning", "deep-reinforcement-learning", "onefile-rl"]
        header = ModelCardData(model_name=name, tags=tags, eval_results=[result], library_name="onefile-rl")
        header["variant"] = f"v{self.variant}"  # with a letter, so that no YAML reader takes it for a number

        defaults = as_json(defaults_of(type(self.args)))
        trained = {
            key: value for key, value in settings.items() if key in ("env_id", "seed") or value != defaults.get(key)
        }
        other = {key: value for key, value in played.items() if value != settings.get(key, value)}
        own_folder = repo_id.partition("/")[2]
        play = ["python", self.script, "--evaluate", self.model, *_words({"env_id": env_id} | other)]
        train = ["python", self.script, *_words(trained)]
        sections = [
            f"---\n{header.to_yaml()}\n---",
            f"# {markdown_text(name)} on {markdown_text(env_id)}",
            f"Trained with onefile-rl. Return over {len(self.returns)} greedy episodes: **{score}**.{self.remark}",
            f"They were played with {markdown_text(shlex.join(_words(other)))}." if other else "",
            '<video controls src="replay.mp4"></video>' if self.filmed else "",
            "Absolute paths are cut to their last name." if settings != self.settings else "",
            "## Play it",
            _code(["hf", "download", repo_id, "--local-dir", own_folder], ["cd", own_folder], play),
            f"## Train it again\n\n{_code(train)}" if self.can_be_repeated else "",
            "## Settings",
            markdown_table(settings),
        ]
        return "\n\n".join(filter(None, sections)) + "\n"


def _words(flags: dict[str, Any]) -> list[str]:
    values = {name: value if isinstance(value, list | tuple) else [value] for name, value in flags.items()}
    return [word for name in flags for word in (flag(name), *map(str, values[name]))]


def _code(*commands: list[str]) -> str:  # indented, since text cannot close such a block
    return "\n".join("    " + line for command in commands for line in shlex.join(command).splitlines())
