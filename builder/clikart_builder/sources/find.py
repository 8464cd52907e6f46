"""Finds the ONNX file, config and tokenizer of a file, a folder or a Hugging Face id."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from clikart_builder.decoder.load import Decoder, decoder_of, load_decoder
from clikart_builder.graph.files import read_model
from clikart_builder.model_files import (
    SourceError,
    clean_view,
    digest_of,
    first_line,
    read_json,
)
from clikart_builder.sources.exports import exported
from clikart_builder.sources.generation_config import (
    encoder_decoder_settings,
    end_tokens,
    sampling_defaults,
)
from clikart_builder.sources.shards import weight_files
from clikart_builder.sources.side_files import (
    ADAPTER_CONFIG,
    check_config,
    declared_quantization,
    refuse_adapter_beside,
    refuse_lost_scales,
)

if TYPE_CHECKING:
    import onnx_ir as ir

    from clikart_builder.sources.checkpoint import Checkpoint

# Among several files, these are the full-precision decoder with a cache, by exporters' convention.
_USUAL_NAMES = ("model.onnx", "decoder_model_merged.onnx", "decoder_with_past_model.onnx")
_BESIDE = {
    "decoder_model_merged.onnx": ("encoder_model.onnx",),
    "decoder_with_past_model.onnx": ("encoder_model.onnx", "decoder_model.onnx"),
}
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json")
_HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*(/\w[\w.-]*)?)(@(?P<revision>[\w./-]+))?", re.ASCII)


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
    adapter: str | None = None
    """As `name`, if one was given apart from the model."""

    def graph(self) -> ir.Model:
        """The ONNX decoder as it is before a build changes anything. Its weights are lazy."""
        if self.checkpoint is not None:
            return exported(self.name, self.checkpoint)
        assert self.onnx is not None
        return read_model(self.onnx)[0]

    def decoder(self, *, follow_graph: bool = True, **ends: Any) -> Decoder:
        """A checkpoint is exported for this, unless an earlier build has done so.

        `ends` are the keyword arguments of `decoder_of`.
        """
        if self.checkpoint is not None:
            return decoder_of(self.graph(), self.config, **ends)
        assert self.onnx is not None
        decoder = load_decoder(self.onnx, self.config, **ends)
        if not follow_graph:
            declared = declared_quantization(self.folders, self.config)
            refuse_lost_scales(self.onnx, decoder.original, declared)
        return decoder

    def fingerprint(self, decoder: Decoder, changes: Sequence[object] = ()) -> str:
        """`changes` describe all that the build does to the model beyond rounding it."""
        content = [self.checkpoint.digest] if self.checkpoint else []
        content += ["long_rope"] * decoder.long_rope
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
                if _blames_config(view, error):
                    raise SourceError(
                        f"The config.json of {self.name} is wrong: {cause}."
                    ) from error
                raise SourceError(
                    f"Cannot load the tokenizer of {self.name}: {cause}. Repair its files, or "
                    "move them away to build a bundle that takes token ids."
                ) from error
            try:
                tokenizer.save_pretrained(folder)
            except Exception as error:  # even for a full disk
                raise OSError(f"cannot write the tokenizer: {first_line(error)}") from error
        return tokenizer


def _blames_config(folder: Path, error: Exception) -> bool:
    """A tokenizer's class is chosen by the model's config, whose faults it then passes on."""
    from transformers import AutoConfig

    try:
        AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as own:
        return str(own) == str(error)
    return False


def resolve(
    model: str | os.PathLike[str],
    *,
    adapter: str | os.PathLike[str] | None = None,
    trust_remote_code: bool = False,
) -> Source:
    """Finds `model` and `adapter`, downloading them where that is needed.

    A Hugging Face id may end in `@revision`. Code and pickled weights that come with a model are
    loaded only with `trust_remote_code`.
    """
    if not (text := os.fspath(model)):
        raise SourceError("No model was given. Name an .onnx file, a folder or a Hugging Face id.")
    try:
        name, path = _locate(text, trust_remote_code)
        adapter_name, lora = _locate(adapter, trust_remote_code) if adapter else (None, None)
        if lora is not None and lora.is_file():
            lora = lora.parent
        if (path / ADAPTER_CONFIG).is_file() and not _has_model(path):
            if lora is not None:
                raise SourceError(f"{name} is an adapter itself. With --adapter, name the base.")
            path, lora = _base_of(path, trust_remote_code), path
        return _from_path(name, path, trust_remote_code, lora, adapter_name)
    except OSError as error:
        raise SourceError(f"Cannot read {text}: {error}.") from error


def _locate(model: str | os.PathLike[str], trust_remote_code: bool) -> tuple[str, Path]:
    """The name that finds it again, and where it lies."""
    # Links stay unresolved: in the Hugging Face cache they lead away from the model's other files.
    path = Path(text := os.fspath(model)).expanduser().absolute()
    if path.exists():
        return str(path), path
    hub_id = _HUB_ID.fullmatch(text)
    if hub_id is None or path.suffix.lower() == ".onnx":
        cause = "is a broken link" if path.is_symlink() else "does not exist"
        raise SourceError(f"{path} {cause}. Name an .onnx file, a folder or a Hugging Face id.")
    return text, _download(hub_id["repo"], hub_id["revision"], trust_remote_code)


def _base_of(adapter: Path, trust_remote_code: bool) -> Path:
    config = read_json(adapter / ADAPTER_CONFIG)
    base, revision = config.get("base_model_name_or_path"), config.get("revision")
    advice = f"Name the base as the model, and give `--adapter {adapter}`."
    if not base or not isinstance(base, str):
        raise SourceError(f"{adapter} is an adapter that does not name its base. {advice}")
    if revision and not Path(base).exists():
        base = f"{base}@{revision}"
    try:
        return _locate(base, trust_remote_code)[1]
    except SourceError as error:
        cause = first_line(error.__cause__) if error.__cause__ else "it does not exist"
        raise SourceError(
            f"Cannot find {base}, the base of {adapter}: {cause}. {advice}"
        ) from error


def _from_path(
    name: str, path: Path, trust_remote_code: bool, lora: Path | None, adapter: str | None
) -> Source:
    # An adapter can be merged only into the checkpoint, so that wins over an export beside it.
    has_adapter = lora is not None or (path / ADAPTER_CONFIG).is_file()
    onnx = None
    if not (has_adapter and weight_files(path)):
        onnx = _find_onnx(path) if path.is_dir() else _check_file(path)
    home = path if onnx is None else onnx.parent
    folders: tuple[Path, ...]
    folders = (home, home.parent) if onnx and home.name.lower() == "onnx" else (home,)
    if onnx and lora:
        raise SourceError(f"An adapter merges into a transformers checkpoint, not into {onnx}.")
    if onnx:
        refuse_adapter_beside(onnx, folders)
    if lora:  # Training may have changed the tokenizer or the chat template.
        folders = (lora, *folders)

    def settings(file: str) -> dict[str, Any]:
        return next(filter(None, (read_json(folder / file) for folder in folders)), {})

    config = read_json(path / "config.json") if lora else settings("config.json")
    check_config(config, name)
    config |= config.get("text_config") or {}
    generation, genai = settings("generation_config.json"), settings("genai_config.json")
    eos_token_ids = end_tokens(
        name, (generation, genai.get("model"), settings("config.json"), config)
    )
    if config.get("is_encoder_decoder"):
        generation = encoder_decoder_settings(config, generation)
    defaults = sampling_defaults(name, generation)
    checkpoint = None
    if onnx is None:
        from clikart_builder.sources.checkpoint import load_checkpoint

        checkpoint = load_checkpoint(path, adapter=lora, trust_remote_code=trust_remote_code)
    return Source(name, onnx, checkpoint, folders, config, eos_token_ids, defaults, adapter)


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
    if not found and any(file.suffix == ".safetensors" for file in weight_files(folder)):
        return None
    found = found or _onnx_files(folder / "onnx")
    if not found and weight_files(folder):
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


def _has_model(folder: Path) -> bool:
    return bool(weight_files(folder) or _onnx_files(folder) or _onnx_files(folder / "onnx"))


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
        if not _has_model(folder):
            wanted = [name, *_BESIDE.get(name, ())]
            fetch(*(f"{home}{file}*" for home in ("", "onnx/") for file in wanted))
    if (folder / ADAPTER_CONFIG).is_file():
        return fetch("adapter_model.bin") if trust_remote_code else folder
    if not _has_model(folder):
        if not trust_remote_code:
            raise SourceError(
                f"{repo} has no safetensors weights and no model.onnx. If it has pickled weights "
                "(pytorch_model.bin) and you trust it, pass --trust-remote-code."
            )
        fetch("pytorch_model*.bin")
    return folder
