"""Finds the ONNX file, config and tokenizer of a file, a folder or a Hugging Face id."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from clikart_builder.decoder.load import Decoder, decoder_of, load_decoder
from clikart_builder.model_files import (
    SourceError,
    checkpoint_files,
    clean_view,
    digest_of,
    first_line,
    read_json,
)
from clikart_builder.sources.exports import exported
from clikart_builder.sources.generation_config import end_tokens, sampling_defaults

if TYPE_CHECKING:
    from clikart_builder.sources.checkpoint import Checkpoint

# Among several files, these are the full-precision decoder with a cache, by exporters' convention.
_USUAL_NAMES = ("model.onnx", "decoder_model_merged.onnx", "decoder_with_past_model.onnx")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json")
_HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*(/\w[\w.-]*)?)(@(?P<revision>[\w./-]+))?", re.ASCII)
# The settings that a build reads. Null always means unset.
_CONFIG_TYPES: dict[str, tuple[tuple[type, ...], str]] = {
    "text_config rope_parameters rope_scaling": ((dict,), "an object"),
    "layer_types": ((list,), "a list"),
    "use_sliding_window": ((bool,), "true or false"),
    "attn_logit_softcapping": ((int, float), "a number"),
    # Some models give a list of windows, one for each layer.
    "sliding_window": ((int, list), "a whole number"),
    "max_position_embeddings original_max_position_embeddings": ((int,), "a whole number"),
    "n_positions max_target_positions max_seq_len": ((int,), "a whole number"),
}


@dataclass(frozen=True)
class Source:
    name: str
    """The Hugging Face id or absolute path that resolves to this model again."""
    onnx: Path | None
    checkpoint: Checkpoint | None
    """One of the two is set."""
    folders: tuple[Path, ...]
    """Where the config and the tokenizer are looked for, nearest first."""
    config: dict[str, Any]
    """`config.json`, with a multimodal model's `text_config` merged in. Empty if there is none."""
    eos_token_ids: tuple[int, ...]
    sampling_defaults: dict[str, Any]

    def decoder(self, **ends: Any) -> Decoder:
        """A checkpoint is exported for this, unless an earlier build has done so.

        `ends` are the keyword arguments of `decoder_of`.
        """
        if self.checkpoint is not None:
            return decoder_of(exported(self.name, self.checkpoint), self.config, **ends)
        assert self.onnx is not None
        return load_decoder(self.onnx, self.config, **ends)

    def fingerprint(self, decoder: Decoder, changes: Sequence[object] = ()) -> str:
        """`changes` describe all that the build does to the model beyond rounding it."""
        content = [self.checkpoint.digest] if self.checkpoint else []
        return digest_of(decoder.files, [*content, *changes])

    def end_tokens(self, tokenizer: Any) -> tuple[int, ...]:
        """The configs', and the tokenizer's."""
        own = getattr(tokenizer, "eos_token_id", None)
        return tuple(dict.fromkeys([*self.eos_token_ids, *([] if own is None else [own])]))

    def save_tokenizer(self, folder: Path) -> Any:
        """Writes the tokenizer in a form that loads with no remote code. Returns it, or None."""
        if not any((home / name).is_file() for home in self.folders for name in _TOKENIZER_FILES):
            return None
        from transformers import AutoTokenizer

        with clean_view(*self.folders) as view:
            try:
                tokenizer = AutoTokenizer.from_pretrained(view, trust_remote_code=False)
            except Exception as error:  # tokenizers raises bare Exceptions
                cause = first_line(error).replace(str(view), self.name)
                raise SourceError(
                    f"Cannot load the tokenizer of {self.name}: {cause}. Repair its files, or "
                    "move them away to build a bundle that takes token ids."
                ) from error
            try:
                tokenizer.save_pretrained(folder)
            except Exception as error:  # even for a full disk
                raise OSError(f"cannot write the tokenizer: {first_line(error)}") from error
        return tokenizer


def resolve(model: str | os.PathLike[str], *, trust_remote_code: bool = False) -> Source:
    """Finds `model`, downloading it where that is needed.

    A Hugging Face id may end in `@revision`. Code and pickled weights that come with a model are
    loaded only with `trust_remote_code`.
    """
    text = os.fspath(model)
    if not text:
        raise SourceError("No model was given. Name an .onnx file, a folder or a Hugging Face id.")
    # Links stay unresolved: in the Hugging Face cache they lead away from the model's other files.
    path = Path(text).expanduser().absolute()
    try:
        if path.exists():
            return _from_path(str(path), path, trust_remote_code)
        hub_id = _HUB_ID.fullmatch(text)
        if hub_id is None or path.suffix.lower() == ".onnx":
            cause = "is a broken link" if path.is_symlink() else "does not exist"
            raise SourceError(f"{path} {cause}. Name an .onnx file, a folder or a Hugging Face id.")
        folder = _download(hub_id["repo"], hub_id["revision"], trust_remote_code)
        return _from_path(text, folder, trust_remote_code)
    except OSError as error:
        raise SourceError(f"Cannot read {text}: {error}.") from error


def _from_path(name: str, path: Path, trust_remote_code: bool) -> Source:
    onnx = _find_onnx(path) if path.is_dir() else _check_file(path)
    home = path if onnx is None else onnx.parent
    folders = (home, home.parent) if onnx and home.name.lower() == "onnx" else (home,)

    def settings(file: str) -> dict[str, Any]:
        return next(filter(None, (read_json(folder / file) for folder in folders)), {})

    config = settings("config.json")
    _check_types(config, name)
    config |= config.get("text_config") or {}
    _check_types(config, name)
    generation, genai = settings("generation_config.json"), settings("genai_config.json")
    eos_token_ids = end_tokens(
        name, (generation, genai.get("model"), settings("config.json"), config)
    )
    defaults = sampling_defaults(name, generation)
    checkpoint = None
    if onnx is None:
        from clikart_builder.sources.checkpoint import load_checkpoint

        checkpoint = load_checkpoint(path, trust_remote_code=trust_remote_code)
    return Source(name, onnx, checkpoint, folders, config, eos_token_ids, defaults)


def _check_types(config: dict[str, Any], name: str) -> None:
    for keys, (types, wanted) in _CONFIG_TYPES.items():
        for key in keys.split():
            if config.get(key) is not None and not isinstance(config[key], types):
                raise SourceError(
                    f"In the config.json of {name}, {key} must be {wanted}, not {config[key]!r}."
                )


def _check_file(path: Path) -> Path:
    if path.suffix.lower() in (".safetensors", ".bin", ".json"):
        raise SourceError(f"{path} is not an ONNX file. Name its folder instead: {path.parent}")
    # A link to another .onnx file has its weights and config beside that file.
    while path.is_symlink() and path.readlink().suffix.lower() == ".onnx":
        path = path.parent / path.readlink()
    return path


def _find_onnx(folder: Path) -> Path | None:
    """The folder's ONNX decoder, or None if it holds a transformers checkpoint to export."""
    found = _onnx_files(folder)
    if not found and any(file.suffix == ".safetensors" for file in checkpoint_files(folder)):
        return None
    found = found or _onnx_files(folder / "onnx")
    if not found and checkpoint_files(folder):
        return None
    if not found:
        raise SourceError(
            f"{folder} holds no .onnx file and no transformers weights (*.safetensors). "
            "Name the model's own folder or file."
        )
    usual = [file for name in _USUAL_NAMES for file in found if file.name == name]
    if len(found) > 1 and not usual:
        names = ", ".join(file.name for file in found)
        raise SourceError(f"{found[0].parent} holds several ONNX files: {names}. Name one of them.")
    return _check_file((usual or found)[0])


def _onnx_files(folder: Path) -> list[Path]:
    # macOS leaves a hidden "._model.onnx" beside each file on foreign file systems.
    return sorted(
        file for file in folder.glob("[!.]*") if file.suffix.lower() == ".onnx" and file.is_file()
    )


def _download(repo: str, revision: str | None, trust_remote_code: bool) -> Path:
    """Fetches the small files and one copy of the weights, in the best form that the repo has."""
    from huggingface_hub import snapshot_download

    def fetch(*patterns: str) -> Path:
        # A pattern's * also matches "/", and subfolders hold the same weights in other formats.
        elsewhere = ["[!o]*/*", "o[!n]*/*", "consolidated*"]
        try:
            return Path(
                snapshot_download(
                    repo, revision=revision, allow_patterns=[*patterns], ignore_patterns=elsewhere
                )
            )
        except Exception as error:  # the hub's client lets its HTTP library's errors through
            raise SourceError(
                f"{repo} is not a file or folder here, and could not be fetched from Hugging Face: "
                f"{first_line(error)}. Check the name; for a gated model, run `hf auth login`."
            ) from error

    code = ["*.py"] if trust_remote_code else []
    folder = fetch("*.json", "*.jinja", "*.model", "merges.txt", "*.safetensors", *code)
    for name in _USUAL_NAMES:
        if not (checkpoint_files(folder) or _onnx_files(folder) or _onnx_files(folder / "onnx")):
            fetch(f"{name}*", f"onnx/{name}*")
    if not (checkpoint_files(folder) or _onnx_files(folder) or _onnx_files(folder / "onnx")):
        if not trust_remote_code:
            raise SourceError(
                f"{repo} has no safetensors weights and no model.onnx. If it has pickled weights "
                "(pytorch_model.bin) and you trust it, pass --trust-remote-code."
            )
        fetch("pytorch_model*.bin")
    return folder
