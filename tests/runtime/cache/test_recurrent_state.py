"""Where checkpoints of recurrent state are left, and what they cost."""

import pytest

from tests.support.cache_model import FULL, RECURRENT, ToyModel, make_cache

SYSTEM = list(range(21))


def reused(model, prompt):
    """Runs a prompt to its end. Returns how much of it was cached."""
    handle = model.add(prompt)
    cached = model.cache.length(handle)
    model.feed(handle, prompt[cached:])
    model.free(handle)
    return cached


@pytest.mark.parametrize("own", [14, 40, 100, 300])
def test_a_shared_prefix_is_reused_from_a_guess_and_then_from_where_prompts_part(own):
    model, system = ToyModel(make_cache([RECURRENT, FULL], max_seq_len=800)), [1] * 400
    cached = [reused(model, system + [question] * own) for question in (7, 8, 9)]
    assert cached[0] == 0 and 400 - max(own, 32) <= cached[1] < cached[2] == 400


def test_a_chats_first_message_is_reused_whole():
    model = ToyModel(make_cache([RECURRENT]))
    model.cache.turn_ends = [0, 20]
    assert [reused(model, SYSTEM + [question] * 30) for question in (7, 8)] == [0, 20]


@pytest.mark.parametrize("slots", [4, 7])
def test_guesses_give_way_to_the_checkpoints_of_next_turns(slots):
    room = RECURRENT.slot_bytes * slots
    model = ToyModel(make_cache([RECURRENT], max_seq_len=200, memory_bytes=room))
    prompts = [[first] * 150 for first in range(slots // 3)]
    for prompt in prompts:
        reused(model, prompt)
    assert {model.cache.length(model.add(prompt)) for prompt in prompts} == {148}


def test_a_next_turn_may_lack_the_last_tokens_of_the_prompt():
    model = ToyModel(make_cache([RECURRENT]))
    assert reused(model, SYSTEM) == 0
    assert reused(model, [*SYSTEM[:-3], 50, 51]) == 12


def test_generation_does_not_push_other_prefixes_out():
    room = make_cache([RECURRENT]).bytes_needed(1) // 2 * 9
    model = ToyModel(make_cache([RECURRENT], memory_bytes=room))
    reused(model, SYSTEM)
    handle = model.add([60, 61])
    model.feed(handle, [60, 61])
    for _ in range(60):
        model.feed(handle, [62])
    assert model.cache.stats().evictions > 8
    answer = model.tokens[handle]
    model.free(handle)
    assert model.cache.length(model.add(SYSTEM)) == 20
    assert model.cache.length(model.add(answer)) == 60


def test_a_sequence_needs_no_room_for_checkpoints():
    needed = make_cache([RECURRENT]).bytes_needed(64)
    model = ToyModel(make_cache([RECURRENT], memory_bytes=needed))
    handle = model.add(SYSTEM)
    for chunk in (SYSTEM, [1, 2, 3], [4], [5], [6] * 9):
        model.feed(handle, chunk)
        assert model.cache.stats().used_bytes == needed
    assert model.cache.rewind_point(handle, 30) == 26
