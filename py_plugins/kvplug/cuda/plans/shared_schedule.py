"""AttentionSchedule, and the way in which a fused layer reads it.

Both sides derive the queues from `SharedSchedule`, which holds only what both of them know.
"""

from collections.abc import Sequence
from typing import NamedTuple

from kvplug.cuda.device import Device
from kvplug.cuda.plan import NULL, Plan, Pointer
from kvplug.cuda.plans import schedule
from kvplug.cuda.plans.attention import Placed
from kvplug.cuda.plans.attributes import check_count
from kvplug.cuda.plans.schedule import MAX_LENGTH, WORK_ITEM_BYTES, Lengths, Queue, Space, Step
from kvplug.cuda.plans.variant import Variant
from kvplug.errors import KvplugError
from kvplug.ops.fused.attention_schedule import SPARE_ROWS, Work
from kvplug.ops.schema import CACHE, Call

KERNEL_OPS = {
    Work.KEY_VALUE: "XQAAttention",
    Work.LATENT: "MLADecode",
    Work.PREFIX: "MLADecode",
    Work.OWN_TOKENS: "MLAPrefill",
}


class SharedSchedule(NamedTuple):
    work: Work
    variant: Variant
    call: Call  # of the schedule or of a layer, for its step sizes and window
    num_heads: int
    kv_heads: int

    @property
    def has_drafts(self) -> bool:
        sizes = self.call.known_sizes
        return sizes["rows"] >= sizes["tokens"]

    @property
    def is_absorbed(self) -> bool:
        """Whether a hybrid layer attends to the step's own tokens in the cache too, as it does if there is no prefill.

        A cache of another type has rounded them, and the model attends to them as they were.
        """
        sizes = self.call.known_sizes
        is_short = sizes["tokens"] <= sizes["batch"] or self.has_drafts
        return is_short and self.variant.cache == self.variant.activation

    @property
    def is_causal(self) -> bool:
        return self.work != Work.PREFIX or self.is_absorbed

    @property
    def lengths(self) -> Lengths:
        if self.work == Work.OWN_TOKENS:
            return Lengths(NULL, cu_seqlens_k=Pointer("cu_seqlens_q"), cache_offsets=Pointer("prefix_lens"))
        return Lengths(Pointer("seq_lens" if self.is_causal else "prefix_lens"))

    @property
    def packed_keys(self) -> int:
        return self.call.known_sizes["tokens"] if self.work == Work.OWN_TOKENS else 0

    def step(self, **table: int) -> Step:
        """Return the step, with the sizes of a layer's table and cache, or else with room for any length."""
        sizes = self.call.known_sizes
        return schedule.checked_step(
            {name: sizes[name] for name in ("tokens", "batch")}
            | {"num_heads": self.num_heads, "kv_heads": self.kv_heads}
            | (table or {"table_width": 1, "num_blocks": 1, "block_size": MAX_LENGTH}),
            causal=self.is_causal,
            window=self.call.attributes.get("window", 0),
        )

    def queues(self, device: Device) -> list[Queue]:
        if self.work == Work.OWN_TOKENS and self.is_absorbed:
            return []
        return schedule.choose_queues(self.variant, self.step(), self.has_drafts, device)

    def space(self, device: Device) -> Space:
        return schedule.space(self.variant, self.step(), device)

    def parts(self, tensor: str, queues: Sequence[Queue]) -> tuple[list[Pointer], list[Pointer]]:
        """Return the two queues' items and counters. Each has half of the tensor, with its counters first."""
        sizes = self.call.known_sizes
        half = 4 * (sizes["tokens"] + SPARE_ROWS) * sizes[f"{tensor}_width"] // 2
        for queue in queues:
            check_count("the number of work items", queue.capacity, half // WORK_ITEM_BYTES - 1)
        return [Pointer(tensor, at + WORK_ITEM_BYTES) for at in (0, half)], [Pointer(tensor, at) for at in (0, half)]

    def placed(
        self, tensor: str, counters: Sequence[Pointer], partials: Sequence[Pointer], device: Device
    ) -> list[Placed]:
        """Return a layer's queues. Their items stay in the schedule, and all that the kernels write is the layer's."""
        queues = self.queues(device)
        items, _ = self.parts(tensor, queues)
        return [Placed(queue, items[i], counters[i], partials) for i, queue in enumerate(queues)]


def plan(call: Call, device: Device) -> Plan:
    given = call.attributes
    work = Work(given["work"])
    if work in (Work.PREFIX, Work.OWN_TOKENS) and "prefix_lens" not in call.inputs:
        raise KvplugError(f"prefix_lens is missing, but work is {work.value}.")
    variant = Variant(
        KERNEL_OPS[work],
        *(CACHE.dtypes[given[name]] for name in ("activation_type", "cache_type")),
        *(given[name] for name in ("key_size", "value_size", "rotary_size", "rotary_pitch")),
    )
    shared = SharedSchedule(work, variant, call, given["num_heads"], given["kv_heads"])
    if not (call.known_sizes["tokens"] and (queues := shared.queues(device))):
        return Plan()
    items, counters = shared.parts("schedule", queues)
    pointers = (*shared.lengths, *items, *counters)
    launch = schedule.launch(variant, shared.step(), shared.packed_keys, queues, pointers, device, is_shared=True)
    return Plan((launch,), alignments={"schedule": 16})
