"""Work lists are read back as the kernel reads them, and must cover each query's keys once."""

from collections import defaultdict
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.attention.cases import ragged_lengths
from clikart_plugins.ops.attention.planning import Planner, WorkList
from clikart_plugins.ops.attention.planning import layout as at
from tests.support.attention_problem import scattered_indices

H100 = Planner(
    group=4,
    window=None,
    page_size=16,
    fp8=False,
    max_rows=128,
    workers=33,
    max_sequences=256,
    max_tokens=16384,
)


def plan_for(planner, past, new, shared=()):
    """The host indices, the work list's words, and each worker's items."""
    host, _ = scattered_indices(past, new, planner.page_size, shared)
    work = np.full(planner.capacity, -7, np.int32)
    work = work[: planner.write(host, work)]
    return host, work, lists_of(planner, work)


def lists_of(planner, work):
    lists = []
    for index in range(planner.workers):
        lists.append([])
        while (item := work[at.HEADER_WORDS + index * at.ITEM_WORDS :][: at.ITEM_WORDS])[at.ROWS]:
            lists[-1].append(item.tolist())
            if not (index := item[at.NEXT]):
                break
    return lists


def items_of(*step):
    return [item for items in plan_for(*step)[2] for item in items]


def queries_of(planner, work, item):
    """Each row's sequence, row, part, parts and slot."""
    for row in range(item[at.ROWS]):
        if item[at.MEMBERS]:
            member, head = divmod(row, planner.group)
            sequence, part, parts, slot = work[item[at.MEMBERS] + member * at.MEMBER_WORDS :][:4]
            yield sequence, head, part + item[at.PART], parts, slot + head * parts
        else:
            part, parts, slot = item[at.PART : at.SLOT + 1]
            yield item[at.SEQUENCE], item[at.FIRST_ROW] + row, part, parts, slot + row * parts


@st.composite
def steps(draw):
    batch = draw(st.integers(1, 24))
    counts = st.sampled_from(draw(st.sampled_from([[1], [1, 1, 0], [1, 1, 1, 1, 0, 3, 50]])))
    lengths = st.integers(0, 40) | st.integers(1500, 4000)
    past, new = (draw(st.lists(kind, min_size=batch, max_size=batch)) for kind in (lengths, counts))
    shared = []
    for _ in range(draw(st.integers(0, 7))):
        long = [b for b in range(batch) if past[b] >= 1500][draw(st.integers(0, 5)) :]
        if sequences := long[:: draw(st.integers(1, 3))]:
            shared.append((sequences, draw(st.integers(0, 1500))))
    planner = Planner(
        group=draw(st.sampled_from([1, 3, 8, 32, 71])),
        window=draw(st.sampled_from([None, None, None, 1, 100, 2000])),
        page_size=draw(st.sampled_from([16, 16, 5, 64])),
        fp8=draw(st.booleans()),
        max_rows=draw(st.sampled_from([64, 128])),
        workers=draw(st.sampled_from([1, 5, 33, 264])),
        max_sequences=batch,
        max_tokens=sum(new),
    )
    return planner, past, new, shared


@given(steps())
@settings(max_examples=150, deadline=None, derandomize=True, database=None)
def test_every_query_meets_each_of_its_keys_once_and_has_its_own_workspace(step):
    planner, past, new, _ = step
    host, work, lists = plan_for(*step)
    seen, appended = defaultdict(list), []
    for item in (item for items in lists for item in items):
        begin, end, table = item[at.KEY_BEGIN], item[at.KEY_END], host.kvcache_start
        assert begin < end and item[at.ROWS] <= planner.max_rows
        blocks = slice(begin // planner.page_size, -(-end // planner.page_size))
        for sequence, row, *merge in queries_of(planner, work, item):
            assert np.array_equal(table[sequence, blocks], table[item[at.SEQUENCE], blocks])
            seen[sequence, row].append((*merge, begin, end))
        if item[at.FRESH_TOKEN] >= 0:
            assert end == host.cu_seqlens_k[item[at.SEQUENCE]]
            appended.append((item[at.FRESH_TOKEN], item[at.SEQUENCE]))

    owners = np.arange(len(new)).repeat(new).tolist()
    if work[at.OWNERS]:
        assert not appended and work[work[at.OWNERS] :].tolist() == owners
    else:
        assert sorted(appended) == list(enumerate(owners))

    assert len(seen) == sum(new) * planner.group
    slots = []
    for (sequence, row), pieces in seen.items():
        part, parts, slot, begin, end = zip(*sorted(pieces), strict=True)
        assert part == tuple(range(len(pieces)))
        assert set(parts) == {len(pieces)} and len(set(slot)) == 1
        position = past[sequence] + row // planner.group
        assert begin[0] <= max(0, position + 1 - (planner.window or position + 1))
        assert position < end[-1] <= host.cu_seqlens_k[sequence]
        assert begin[1:] == end[:-1] and not any(key % at.KEY_ALIGNMENT for key in begin[1:])
        slots += range(slot[0], slot[0] + len(pieces)) if len(pieces) > 1 else []
    assert len(set(slots)) == len(slots) and max(slots, default=0) < planner.workspace_rows


@pytest.mark.parametrize(
    "changes", [{}, {"window": 700}, {"window": 700, "chunked": True}, {"causal": False}], ids=str
)
@pytest.mark.parametrize("past", [[670], [690, 2000, 5], [*range(1330, 1400, 6), 600, 9]], ids=len)
def test_a_list_kept_between_decode_steps_reads_what_a_new_one_would(changes, past, monkeypatch):
    planner, new = replace(H100, **changes), [1] * len(past)
    shared = [(range(12), 1024)] * (len(past) > 12)
    host, _ = scattered_indices(np.add(past, 80), new, shared=shared)
    host.cu_seqlens_k[:] -= 80

    def reads(work):
        found = defaultdict(list)
        for item in (item for items in lists_of(planner, work) for item in items):
            pages = host.kvcache_start[item[at.SEQUENCE]]
            keys = np.arange(item[at.KEY_BEGIN], item[at.KEY_END])
            assert len(keys)
            for sequence in {query[0] for query in queries_of(planner, work, item)}:
                found[sequence] += (16 * pages[keys // 16] + keys % 16).tolist()
            if not item[at.MEMBERS]:
                assert item[at.FIRST_POSITION] == host.cu_seqlens_k[item[at.SEQUENCE]] - 1
        return {sequence: sorted(keys) for sequence, keys in found.items()}

    kept, fresh, write, plans = (
        WorkList(planner),
        np.zeros(planner.capacity, "i"),
        Planner.write,
        [],
    )
    monkeypatch.setattr(Planner, "write", lambda *given: plans.append(1) or write(*given))
    for step in range(80):
        if step == 40:  # Another sequence of the same length takes a member's place.
            host.kvcache_start[0] += 10_000
        kept.update(host)
        assert reads(kept.words) == reads(fresh[: write(planner, host, fresh)])
        host.cu_seqlens_k[:] += planner.causal
    assert len(plans) < 25


@pytest.mark.parametrize("workers", [27, 33, 88, 264])
@pytest.mark.parametrize(
    ("past", "new"),
    [
        (ragged_lengths(256, 2048), [1] * 256),
        (ragged_lengths(64, 8192), [1] * 64),
        ([131072, *ragged_lengths(127, 1024)], [1] * 128),
        ([512, *ragged_lengths(63, 4096)], [512] + [1] * 63),
        ([0], [16384]),
    ],
    ids=["256", "64", "one-giant", "mixed", "prefill"],
)
def test_no_block_gets_much_more_than_the_mean_work(past, new, workers):
    """Every SM holds equally many blocks, so this bounds the SMs too."""
    _, _, lists = plan_for(replace(H100, workers=workers), past, new)
    keys = [sum(item[at.KEY_END] - item[at.KEY_BEGIN] for item in items) for items in lists]
    print(f"{max(keys) / np.mean(keys):.3f} times the mean")
    assert max(keys) <= 1.15 * np.mean(keys)


def test_a_small_step_gives_no_block_a_second_item_and_splits_no_short_sequence():
    _, _, lists = plan_for(H100, [100, 255, 1000, 30], [1] * 4)
    assert max(map(len, lists)) == 1
    parts = {item[at.SEQUENCE]: item[at.PARTS] for items in lists for item in items}
    assert parts[0] == parts[1] == parts[3] == 1 and parts[2] > 8


def shared_keys(*step):
    """How many keys are read for groups of each size."""
    keys = defaultdict(int)
    for item in items_of(*step):
        if item[at.MEMBERS]:
            keys[item[at.ROWS] // step[0].group] += item[at.KEY_END] - item[at.KEY_BEGIN]
    return keys


def test_groups_under_a_common_system_prompt_are_all_found():
    groups = [(range(0, 20, 2), 4096), (range(1, 13, 2), 2048)]
    step = (H100, [5000] * 20, [1] * 20)
    assert shared_keys(*step, [(range(20), 512), *groups]) == {20: 512, 10: 3584, 6: 1536}
    assert shared_keys(*step, [(range(20), 32), *groups]) == {10: 4096, 6: 2048}


@pytest.mark.parametrize(("members", "keys"), [(30, 240), (2, 1008)])
def test_sharing_is_left_alone_where_it_would_not_pay(members, keys):
    assert not shared_keys(H100, [2000] * members, [1] * members, [(range(members), keys)])


def test_a_prefill_workers_whole_items_come_before_its_pieces():
    _, _, lists = plan_for(H100, [50000], [2048])
    for items in lists:
        assert all(a[at.PARTS] == 1 or b[at.PARTS] > 1 for a, b in pairwise(items))
