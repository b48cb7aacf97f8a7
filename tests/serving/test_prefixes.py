from collections import Counter

import pytest

from kvplug_serve.ray import prefixes
from kvplug_serve.ray.prefixes import PrefixTable, prefix_hashes

pytestmark = pytest.mark.fast
IDLE = dict.fromkeys("abc", 0)


def route(table, prompt, loads=IDLE):
    replica = table.rank(prefix_hashes(prompt), loads)[0]
    table.remember(prefix_hashes(prompt), replica)
    return replica


def conversation(*texts):
    return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]


@pytest.mark.parametrize(
    "prompt",
    [
        lambda topic, more: f"{topic}" * 100 + "?" * more,
        lambda topic, more: [topic] * 20 + [9] * more,
        lambda topic, more: conversation(f"{topic}?", *["Yes.", "Why?"] * more),
    ],
    ids=["text", "tokens", "messages"],
)
def test_new_prompts_spread_and_their_continuations_return(prompt):
    table = PrefixTable()
    homes = [route(table, prompt(topic, 0)) for topic in range(6)]
    assert Counter(homes) == dict.fromkeys("abc", 2)
    for topic in (3, 0, 0, 5, 1, 4, 2):
        assert route(table, prompt(topic, 1), IDLE | {homes[topic]: 1}) == homes[topic]


def test_the_longest_prefix_wins_and_only_a_prefix_counts():
    table = PrefixTable()
    table.remember(prefix_hashes("s" * 128 + "x" * 64), "c")
    table.remember(prefix_hashes("s" * 64), "b")
    table.remember(prefix_hashes("t" * 64 + "s" * 64 + "x" * 64), "a")
    assert table.rank(prefix_hashes("s" * 128 + "x" * 64), IDLE) == ["c", "b", "a"]


def test_a_hot_prefix_spills_over():
    table, loads = PrefixTable(), dict(IDLE)
    for _ in range(90):
        loads[route(table, "hot" * 100, loads)] += 1
        assert max(loads.values()) <= 1.25 * min(loads.values()) + 2


def test_old_prompts_and_lost_replicas_are_forgotten(monkeypatch):
    monkeypatch.setattr(prefixes, "REMEMBERED_HASHES", 4)
    table, old = PrefixTable(), prefix_hashes("o" * 192)
    table.remember(old, "a")
    table.remember(prefix_hashes("n" * 128), "a")
    assert table._shared(old, "a") == 2
    table.rank(old, {"b": 0})
    assert table._shared(old, "a") == 0
