"""Which of a folder's files hold a checkpoint's weights."""

from pathlib import Path

from clikart_builder.model_files import SourceError, read_json

_FORMS = (("model", ".safetensors"), ("pytorch_model", ".bin"))


def weight_files(folder: Path) -> list[Path]:
    """All that may hold a model's weights, in the best form that `folder` has."""
    safe = [f for f in folder.glob("[!.]*.safetensors") if not f.name.startswith("adapter_")]
    return sorted(safe or folder.glob("pytorch_model*.bin"))


def shards_of(folder: Path) -> list[Path]:
    """Those that transformers would load: the one file, or else those that the index lists."""
    found = weight_files(folder)
    stem, suffix = next(form for form in _FORMS if form[1] == found[0].suffix)
    if (single := folder / f"{stem}{suffix}") in found:
        return [single]
    return indexed(folder, suffix, complete=True) or found


def indexed(folder: Path, suffix: str, *, complete: bool = False) -> list[Path]:
    """The files that the folder's index lists. Unless they must be `complete`, those it has."""
    stem = next(stem for stem, own in _FORMS if own == suffix)
    if not (index := folder / f"{stem}{suffix}.index.json").is_file():
        return []
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(n, str) for n in places.values()):
        raise SourceError(f"{index} must have a weight_map from tensors to files.")
    names = sorted(set(places.values()))
    if outside := [name for name in names if Path(name).is_absolute() or ".." in Path(name).parts]:
        raise SourceError(f"{index} lists {outside[0]!r}, which is outside the model's folder.")
    missing = [name for name in names if not (folder / name).is_file()]
    if missing and complete:
        raise SourceError(
            f"{folder} lacks {len(missing)} of the {len(names)} files that {index.name} lists, "
            f"such as {missing[0]}. Download or copy the checkpoint again."
        )
    return [folder / name for name in names if name not in missing]
