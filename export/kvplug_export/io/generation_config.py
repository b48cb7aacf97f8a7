"""The generation_config.json that a model folder keeps."""

import json
import warnings

from kvplug.errors import InputError
from kvplug.model.folder import GENERATION_CONFIG
from kvplug.runtime.sampling.generation_config import PENALTIES, SAMPLING, parse_generation_config
from kvplug_export.io.checkpoint_files import CheckpointFiles, Fields

SAMPLING_FIELDS = ("do_sample", *SAMPLING, *PENALTIES)


def read_generation_fields(files: CheckpointFiles) -> Fields:
    """Return the model's own file, or else the sampling settings that older models keep in config.json."""
    if files.find(GENERATION_CONFIG):
        return files.json(GENERATION_CONFIG)
    return with_sampling_of(files.json("config.json"), {})


def with_sampling_of(source: Fields, fields: Fields) -> Fields:
    """Return `fields` with the sampling settings of `source` in place of its own."""
    others = {name: value for name, value in fields.items() if name not in SAMPLING_FIELDS}
    return others | {name: source[name] for name in SAMPLING_FIELDS if source.get(name) is not None}


def generation_config_text(fields: Fields) -> str:
    """Return the file's text, or "" if there is nothing to keep. A value that would stop it loading is left out."""
    usable = {}
    for name, value in fields.items():
        try:
            parse_generation_config({name: value})
            usable[name] = value
        except InputError as error:
            warnings.warn(f"A setting is left out of the model's {GENERATION_CONFIG}: {error}", stacklevel=1)
    return json.dumps(usable, indent=2) + "\n" if usable else ""
