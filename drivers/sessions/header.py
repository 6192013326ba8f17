"""The header of a session: the metadata record and the attachments before its first message.

`docs/files.md` describes the format.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from vlip.models.core.problem import CUSTOM_SENSOR_NAME
from vlip.models.deployment.model_file import Model

FORMAT_VERSION = 2
METADATA_RECORD_NAME = "vlip"
MODEL_ATTACHMENT_NAME = "model.vlip"  # if a session has only one model
# The settings that list the streams of a fusion: one of their answers, or one of their frames.
FUSED_STREAMS_KEY = "fused_streams"
JOINED_STREAMS_KEY = "joined_streams"


class RecordedStream(NamedTuple):
    """The settings of one stream of a session, and its model if it has one."""

    settings: dict[str, Any]
    model: Model | None


class SessionHeader(NamedTuple):
    """The streams of a session by name, whether a rig file defined them, and the user's `meta`."""

    streams: Mapping[str, RecordedStream]
    is_rig: bool
    user_metadata: Mapping[str, str]


def encode_header(header: SessionHeader) -> tuple[dict[str, str], dict[str, bytes]]:
    """Return the metadata record, and the attachments by name.

    Streams with the same model share one attachment.
    """
    models = {model.digest: model for _, model in header.streams.values() if model}
    attachment_names = {
        digest: MODEL_ATTACHMENT_NAME if len(models) == 1 else f"{digest}.vlip" for digest in models
    }
    stream_settings = {}
    for name, (settings, model) in header.streams.items():
        attachment_name = attachment_names[model.digest] if model else None
        stream_settings[name] = settings | {"model": attachment_name}
    metadata = {
        "format_version": str(FORMAT_VERSION),
        "settings": json.dumps({"streams": stream_settings, "is_rig": header.is_rig}),
    }
    if len(header.streams) == 1:  # for other MCAP tools; `decode_header` does not read these
        [(settings, model)] = header.streams.values()
        if model:
            metadata |= {"seed": str(settings["seed"]), "model_sha256": model.digest}
    if header.user_metadata:
        metadata["meta"] = json.dumps(header.user_metadata)
    attachments = {attachment_names[digest]: model.to_bytes() for digest, model in models.items()}
    return metadata, attachments


def decode_header(
    metadata: Mapping[str, str], attachments: Mapping[str, bytes], path: Path
) -> SessionHeader:
    """Decode a header of any format up to `FORMAT_VERSION`. Error messages name `path`."""
    format_version = int(metadata["format_version"])
    if format_version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has session format {format_version}, but the newest that is supported is "
            f"{FORMAT_VERSION}; upgrade vlip"
        )
    models = {
        name: Model.from_bytes(data, f"the model in {path}") for name, data in attachments.items()
    }
    settings = json.loads(metadata["settings"])
    if format_version == 1:
        settings = _migrate_format_1(settings, models.get(MODEL_ATTACHMENT_NAME))
    streams = {
        name: RecordedStream(stream_settings, models.get(stream_settings["model"]))
        for name, stream_settings in settings["streams"].items()
    }
    user_items = json.loads(metadata.get("meta", "{}")).items()
    user_metadata = {str(key): str(value) for key, value in user_items}
    return SessionHeader(streams, settings.get("is_rig", True), user_metadata)


def _migrate_format_1(settings: dict[str, Any], model: Model | None) -> dict[str, Any]:
    """Format 1 has one stream, whose settings are at the top level."""
    name = settings.get("stream", _get_default_stream_name(settings, model))
    attachment_name = MODEL_ATTACHMENT_NAME if model else None
    return {"streams": {name: settings | {"model": attachment_name}}, "is_rig": False}


def _get_default_stream_name(settings: dict[str, Any], model: Model | None) -> str:
    if model:
        return model.spec.sensor
    return str(settings.get("notes", {}).get("sensor", CUSTOM_SENSOR_NAME))
