"""Reading a rig: a TOML file with the settings of several streams."""

from dataclasses import fields, replace
from pathlib import Path
from typing import Any, NamedTuple

from vlip.drivers.source_address import FileAddress, parse_source
from vlip.models.sensors import read_toml
from vlip.pipeline.runtime.settings import INFERENCE_SETTINGS, Settings

MAX_STREAM_COUNT = 64
PATH_SETTINGS = ("source", "profile", "model", "record", "keys")
TYPE_DESCRIPTIONS = {
    str: "text in quotes",
    int: "an integer",
    float: "a number",
    bool: "true or false",
    list[str]: "a [list] of text in quotes",
    list[float]: "a [list] of numbers",
    dict: "a table",
}
STREAM_SETTING_TYPES: dict[str, type] = {
    "name": str,
    "sensor": str,
    "source": str,
    "profile": str,
    "model": str,
    "no_model": bool,
    "backend": str,
    "samples": int,
    "level": float,
    "seed": int,
    "position": list[float],
    "orientation": list[float],
}
RIG_SETTING_TYPES: dict[str, type] = {
    "bind": str,
    "record": str,
    "keys": str,
    "open": bool,
    "speed": float,
    "frames": int,
    "wait_for_subscriber": bool,
    "events": list[str],
    "meta": dict,
    **{name: STREAM_SETTING_TYPES[name] for name in INFERENCE_SETTINGS},
}
FUSION_SETTING_TYPES: dict[str, type] = {
    "streams": list[str],
    **{
        name: STREAM_SETTING_TYPES[name]
        for name in ("name", "model", "no_model", *INFERENCE_SETTINGS)
    },
}


class Rig(NamedTuple):
    """The settings of a rig, of its streams, and of its fusions with the names of their streams."""

    settings: Settings
    streams: list[Settings]
    fusions: list[tuple[Settings, list[str]]]


def read_rig(options: Settings) -> Rig:
    """Return the rig in `options.config`.

    Any of `options` that differs from its default overrides the file.
    """
    path = Path(options.config or "")
    overrides = {
        field.name: getattr(options, field.name)
        for field in fields(options)
        if getattr(options, field.name) != field.default
    }
    stream_options = overrides.keys() - RIG_SETTING_TYPES.keys() - {"config", "overwrite"}
    if stream_options:
        raise ValueError(
            f"`{min(stream_options)}=` applies to one stream; set it in its table in {path}"
        )
    table = read_toml(path)
    shared_names = overrides.keys() & set(INFERENCE_SETTINGS) - {"seed"}
    shared_overrides = {name: overrides[name] for name in shared_names}
    try:
        stream_tables = _pop_tables(table, "streams", "stream")
        fusion_tables = _pop_tables(table, "fusion", "fusions")
        if not stream_tables:
            raise ValueError("there is no stream; add a table such as [streams.left] for each one")
        settings = Settings(**_parse_table(table, RIG_SETTING_TYPES, path.parent) | overrides)
        rig = Rig(settings, [], [])
        for index, subtable in enumerate(stream_tables + fusion_tables):
            is_fusion = index >= len(stream_tables)
            types = FUSION_SETTING_TYPES if is_fusion else STREAM_SETTING_TYPES
            values = _parse_table(subtable, types, path.parent)
            values.setdefault("seed", settings.seed + index)
            member_names = values.pop("streams", [])
            stream = replace(settings, **values | shared_overrides)
            if is_fusion:
                rig.fusions.append((replace(stream, name=stream.name or "fusion"), member_names))
            else:
                rig.streams.append(stream)
    except ValueError as error:
        raise ValueError(f"in {path}: {error}") from error
    return rig


def _pop_tables(table: dict[str, Any], key: str, alias: str) -> list[dict[str, Any]]:
    """Remove and return the tables `[KEY.NAME]`, or an array `[[KEY]]` of tables with a `name`."""
    tables = table.pop(key, None) or table.pop(alias, None) or []
    if isinstance(tables, dict) and all(isinstance(value, dict) for value in tables.values()):
        tables = [{"name": name} | value for name, value in tables.items()]
    if not (isinstance(tables, list) and all(isinstance(value, dict) for value in tables)):
        raise ValueError(f"{key} must be tables with names, such as [{key}.hand]")
    if len(tables) > MAX_STREAM_COUNT:
        raise ValueError(f"a rig may have at most {MAX_STREAM_COUNT} streams; got {len(tables)}")
    return tables


def _parse_table(table: dict[str, Any], types: dict[str, type], directory: Path) -> dict[str, Any]:
    settings = {key.lower().replace("-", "_"): value for key, value in table.items()}
    if len(settings) < len(table):
        raise ValueError(f"two of {list(table)} are spellings of the same setting; remove one")
    for name, value in settings.items():
        _check_setting(name, value, types)
    return {name: _normalise_value(name, value, directory) for name, value in settings.items()}


def _check_setting(name: str, value: Any, types: dict[str, type]) -> None:
    import msgspec  # here, so that a stream without a rig starts 10 ms sooner

    if name not in types:
        raise ValueError(f"unknown setting {name!r}; use {', '.join(types)}")
    try:
        msgspec.convert(value, types[name])
    except msgspec.ValidationError as error:
        raise ValueError(
            f"{name} must be {TYPE_DESCRIPTIONS[types[name]]}; got {value!r}"
        ) from error


def _normalise_value(name: str, value: Any, directory: Path) -> Any:
    if name == "meta":
        return {key: str(item) for key, item in value.items()}
    if name in ("sensor", "backend"):
        return value.lower()
    return _resolve_path(name, value, directory) if name in PATH_SETTINGS else value


def _resolve_path(name: str, value: str, directory: Path) -> str:
    """A path is relative to the rig's `directory`, and may have slashes or backslashes."""
    if not value.isprintable():
        raise ValueError(f"a backslash in {name} became a control character; use 'single quotes'")
    if name == "source" and not isinstance(parse_source(value), FileAddress):
        return value
    path = directory / Path(value.replace("\\", "/")).expanduser()
    is_shipped_profile = name == "profile" and path.suffix != ".toml" and not path.exists()
    return value if is_shipped_profile else str(path)
