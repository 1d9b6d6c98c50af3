"""Finds a model's files by folder or Hugging Face name, and checks them before any compilation."""

import dataclasses
import fnmatch
import hashlib
import json
import os
from pathlib import Path
from typing import Any

import huggingface_hub
from etils import epath
from tqdm import tqdm

from marsjax import storage
from marsjax.errors import MarsjaxError, first_line, require
from marsjax.models import untrained
from marsjax.models.config import ModelConfig, parse_config
from marsjax.models.tiny import tiny_model_folder
from marsjax.models.weights import WeightFiles

_SMALL_FILES = ["*.json", "*.jinja", "*.model", "merges.txt"]
_KEYS_OUTSIDE_DIGEST = ("_name_or_path", "transformers_version")


@dataclasses.dataclass(frozen=True)
class ModelSpec:
    """All of a model that compilation depends on."""

    config: ModelConfig
    vocab_size: int
    """The tokenizer's vocabulary size. Ids from here up are never sampled or trained."""
    end_tokens: frozenset[int]
    """Every end token that the config, the generation config or the tokenizer declares."""


@dataclasses.dataclass(frozen=True)
class Model(ModelSpec):
    """A checked model on the local disk, with its tokenizer. No weight is loaded yet."""

    files: WeightFiles
    tokenizer: Any
    digest: str
    """A hash that changes with the weights and with config.json, and not with where they lie."""
    folder: Path

    @property
    def revision(self) -> str:
        """The hub's commit, which `name@revision` fetches again. Empty for any other source."""
        return self.folder.name if self.folder.parent.name == "snapshots" else ""

    def small_files(self) -> list[Path]:
        """Returns the files of the config, tokenizer, chat template and generation settings."""
        return sorted({path for pattern in _SMALL_FILES for path in self.folder.glob(pattern)})


def open_model_spec(name: str) -> ModelSpec:
    """Returns a model's spec from its config.json alone; `name` may be that file.

    The end token is a stand-in, since any one compiles as well as another.
    """
    try:
        path = Path(os.path.expanduser(name))
        if not path.is_file():
            path = _find(name, ["config.json"]) / "config.json"
        config = parse_config(_read_json(path))
    except MarsjaxError as error:
        raise MarsjaxError(f"model {name}: {error}") from error
    return ModelSpec(config, config.vocab_size, frozenset({0}))


def open_model(name: str) -> Model:
    """Returns a checked model, downloading it if need be.

    `name` is a folder, local or in a bucket, a Hugging Face name, or one of the built-in random
    models, "tiny" and "random:...".
    """
    try:
        folder = _find(name, _SMALL_FILES)
        raw = _read_json(folder / "config.json")
        config = parse_config(raw)
        tokenizer = _load_tokenizer(folder)
        require(
            len(tokenizer) <= config.vocab_size,
            f"the tokenizer has {len(tokenizer)} tokens and the model only {config.vocab_size}",
        )
        end_tokens = _end_tokens(folder, raw, tokenizer)
        files = WeightFiles(_find(name, [*_SMALL_FILES, "model*.safetensors"]), config)
    except MarsjaxError as error:
        raise MarsjaxError(f"model {name}: {error}") from error
    settings = sorted((name, raw[name]) for name in raw if name not in _KEYS_OUTSIDE_DIGEST)
    digest = hashlib.blake2b(json.dumps([files.digest(), settings]).encode(), digest_size=8)
    return Model(config, len(tokenizer), end_tokens, files, tokenizer, digest.hexdigest(), folder)


class _Progress(tqdm):
    """A progress bar that shows only on a terminal, and only for a download that takes a while."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs.pop("name", None)
        super().__init__(*args, **kwargs | {"disable": None, "leave": False, "delay": 1})


def _find(name: str, patterns: list[str]) -> Path:
    """Returns a model's local folder, after fetching any remote files that match `patterns`."""
    if storage.is_remote(name):

        def wanted(file: str) -> bool:
            return "/" not in file and any(fnmatch.fnmatch(file, each) for each in patterns)

        return storage.local_copy(epath.Path(name), storage.cache_root(), wanted)
    folder = Path(os.path.expanduser(name))
    if os.path.isdir(folder):
        return folder
    if name.startswith(untrained.PREFIX):
        return untrained.untrained_model_folder(name)
    if name == "tiny":
        return tiny_model_folder()
    require(not os.path.exists(folder), "this is a file; name the folder that holds config.json")
    require(not name.startswith((".", "/", "~")) and name.count("/") <= 1, "no such folder")
    name, _, revision = name.partition("@")
    try:
        return Path(
            huggingface_hub.snapshot_download(
                name,
                revision=revision or None,
                allow_patterns=patterns,
                ignore_patterns="*/*",
                tqdm_class=_Progress,
            )
        )
    except Exception as error:  # the hub's, its HTTP client's and the disk's share no base
        raise MarsjaxError(
            f"no such folder, and the download failed: {first_line(error)}"
        ) from error


def _read_json(path: Path) -> dict[str, Any]:
    """Returns the JSON object in a file. Raises `MarsjaxError` if there is none."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise MarsjaxError(f"cannot read {path.name}: {first_line(error)}") from error
    require(isinstance(content, dict), f"{path.name} does not hold a JSON object")
    return content


def _load_tokenizer(folder: Path) -> Any:
    """Returns the folder's tokenizer, which must have a chat template. It runs no remote code."""
    from transformers import AutoTokenizer  # seconds to import, so only for a usable config

    names = "tokenizer.json", "tokenizer.model", "vocab.json"
    require(
        any((folder / name).exists() for name in names),
        "no tokenizer.json, tokenizer.model or vocab.json",
    )
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises bare Exceptions
        raise MarsjaxError(f"cannot load the tokenizer: {first_line(error)}") from error
    require(tokenizer.chat_template, "the tokenizer has no chat template; use an instruct model")
    return tokenizer


def _end_tokens(folder: Path, config: dict[str, Any], tokenizer: Any) -> frozenset[int]:
    """Returns every end token that the config, the tokenizer or the generation config declares."""
    declared = [config.get("eos_token_id"), tokenizer.eos_token_id]
    if (path := folder / "generation_config.json").exists():
        declared.append(_read_json(path).get("eos_token_id"))
    end_tokens = []
    for ids in declared:
        if isinstance(ids, list):
            end_tokens += ids
        elif ids is not None:
            end_tokens.append(ids)
    require(end_tokens, "no eos_token_id is declared, so no reply could end")
    return frozenset(end_tokens)
