"""The settings of a LoRA adapter, from peft's adapter_config.json."""

import math
import re
from typing import Any

from kvplug_export.hf.checkpoint.lazy import RefusalError
from kvplug_export.io.checkpoint_files import Fields, section

ADAPTER_CONFIG = "adapter_config.json"
REMEDY = "Merge it into its base model with peft's merge_and_unload(), and export the result."
APPLIED = {
    *("peft_type", "task_type", "base_model_name_or_path", "revision", "init_lora_weights"),
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "modules_to_save"),
}
# They matter only in training, or the adapter's tensors and the model's modules show what they say.
IMPLIED = {
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias", "fan_in_fan_out"),
    *("lora_dropout", "inference_mode", "merge_weights", "eva_config", "qalora_group_size", "megatron_core"),
    *("auto_mapping", "peft_version", "runtime_config", "ensure_weight_tying"),
}
# The others, such as PiSSA, change the base's weights before training.
PLAIN_INITIALISATIONS = (None, True, False, "gaussian", "eva", "orthogonal")


class AdapterSettings:
    """It refuses any setting that is turned on and not known."""

    def __init__(self, fields: Fields) -> None:
        self._fields = fields
        if (kind := fields.get("peft_type")) != "LORA":
            raise RefusalError(f"peft_type is {kind} in its {ADAPTER_CONFIG}, and only LORA is merged. {REMEDY}")
        if (task := fields.get("task_type")) not in (None, "CAUSAL_LM"):
            raise RefusalError(f"its adapter is for the task {task}, and not for CAUSAL_LM.")
        if (start := fields.get("init_lora_weights")) not in PLAIN_INITIALISATIONS:
            raise RefusalError(f"its adapter has init_lora_weights={start}, which may change its base. {REMEDY}")
        if unknown := sorted(name for name in fields.keys() - APPLIED - IMPLIED if fields[name]):
            raise RefusalError(f"its adapter has the setting {unknown[0]}, which kvplug does not apply. {REMEDY}")
        self.base = fields.get("base_model_name_or_path")
        self.revision = fields.get("revision")
        self.uses_dora = bool(fields.get("use_dora"))

    def rank(self, module: str) -> float:
        return self._number("r", "rank_pattern", module)

    def scaling(self, module: str) -> float:
        rank = self.rank(module)
        divisor = math.sqrt(rank) if self._fields.get("use_rslora") else rank
        return self._number("lora_alpha", "alpha_pattern", module) / divisor

    def trains_a_copy(self, module: str) -> bool:
        """Whether the module was trained whole. peft does that to a copy, which is no longer tied."""
        return any(module.endswith(str(name)) for name in self._fields.get("modules_to_save") or [])

    def _number(self, usual: str, exceptions: str, module: str) -> float:
        patterns = section(self._fields, exceptions)
        try:
            found = (patterns[pattern] for pattern in patterns if re.match(rf"(.*\.)?({pattern})$", module))
            number: Any = next(found, self._fields.get(usual))
        except re.error as error:
            raise RefusalError(f"{exceptions} in its {ADAPTER_CONFIG} has a faulty pattern: {error.msg}.") from error
        if type(number) not in (int, float) or not math.isfinite(number):
            raise RefusalError(f"its {ADAPTER_CONFIG} gives {module} {usual}={number!r}, which must be a number.")
        return float(number)
