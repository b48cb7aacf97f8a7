"""Finding a checkpoint's chat template."""

from typing import Any

from kvplug.errors import KvplugError
from kvplug.model.folder import CHAT_TEMPLATE
from kvplug_export.io.checkpoint_files import CheckpointFiles

TEMPLATE_FILES = (CHAT_TEMPLATE, "additional_chat_templates/default.jinja")
NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
TEMPLATE_CONFIGS = ("tokenizer_config.json", "chat_template.json")


def read_template(files: CheckpointFiles) -> str:
    """Return the template, or "" if there is none."""
    for name in TEMPLATE_FILES:
        if template := files.text(name):
            return template
    for name in TEMPLATE_CONFIGS:
        if templates := files.json(name).get("chat_template"):
            return default_template(templates, str(files.find(name)))
    if named := files.matching(NAMED_TEMPLATES):
        return default_template({path.stem: path for path in named}, str(named[0].parent))
    return ""


def default_template(templates: Any, owner: str) -> str:
    """Return a template as it is, or the one named "default" from a list or a mapping of templates."""
    if isinstance(templates, list) and all(isinstance(item, dict) for item in templates):
        templates = {str(item.get("name")): item.get("template") for item in templates}
    if isinstance(templates, dict):
        if "default" not in templates:
            raise KvplugError(
                f"{owner} has the chat templates {', '.join(templates)}, but none named default. "
                f"Save the one to use as {CHAT_TEMPLATE} beside the model."
            )
        templates = templates["default"]
    if not isinstance(templates, str):
        raise KvplugError(f"The chat template of {owner} is a {type(templates).__name__}, but must be a string.")
    return templates
