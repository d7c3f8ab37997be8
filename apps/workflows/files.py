"""Finds and reads the files that a command is given."""

from pathlib import Path

from apps.core.errors import Invalid
from apps.engine.definition.document import MAX_CHARACTERS


def list_definition_files(path: Path, excluded: Path | None = None) -> list[Path]:
    """Return the file itself, or a folder's YAML files at any depth, except hidden ones."""
    if not path.is_dir():
        return [path]
    found = [
        file
        for file in sorted(path.rglob("*"))
        if file.suffix.lower() in (".yaml", ".yml")
        and not any(part.startswith(".") for part in file.relative_to(path).parts)
        and not (excluded and file.resolve() == excluded.resolve())
    ]
    if not found:
        raise Invalid(f"{path} holds no .yaml or .yml file.")
    return found


def read_text_file(file: Path) -> str:
    try:
        with file.open(encoding="utf-8-sig") as stream:
            text = stream.read(MAX_CHARACTERS + 1)
    except UnicodeDecodeError:
        raise Invalid(f"{file}: This is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise Invalid(f"Cannot read {file}: {error.strerror}.") from None
    if len(text) > MAX_CHARACTERS:
        raise Invalid(f"{file}: A file may have {MAX_CHARACTERS:,} characters at most.")
    return text
