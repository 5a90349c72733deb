from collections import Counter
from dataclasses import replace

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandboxd.config import parse_config
from sandboxd.errors import ConfigError
from sandboxd.fleet import marks
from sandboxd.fleet.placement import PATIENCE, Candidate, Wish, choose, choose_for_program, rank
from sandboxd.model.ids import new_sandbox_id, node_tag, tag_of
from sandboxd.model.template import Recipe, Step

KEYS = st.text(max_size=6)
WAITS = st.sampled_from([0, PATIENCE])


@st.composite
def fleets(draw, least=1):
    nodes = []
    for index in range(draw(st.integers(least, 7))):
        capacity, holds = draw(st.integers(1, 12)), draw(st.booleans())
        nodes.append(
            Candidate(
                name=f"n{index}",
                capacity=capacity,
                ceiling=capacity,
                room=draw(st.integers(0, capacity)),
                queued=draw(st.integers(0, 5)),
                warm=draw(st.integers(0, 3)) * holds,
                holds=holds,
                layers=draw(st.sampled_from([0, 0.5, 1])),
                builds=draw(st.integers(0, 3)),
            )
        )
    return nodes


def wishes(group=None):
    return st.builds(Wish, KEYS, st.integers(1, 4), st.none() | KEYS if group is None else group)


def idle(*capacities, holds=True):
    return [
        Candidate(name=f"n{i}", capacity=it, ceiling=it, room=it, holds=holds)
        for i, it in enumerate(capacities)
    ]


def chosen(nodes, *arguments):
    choice = choose(nodes, *arguments)
    return next(node for node in nodes if node.name == choice.host), choice.wait


@given(fleets(), wishes(), KEYS, WAITS, st.randoms())
def test_every_daemon_chooses_alike_and_a_node_that_can(nodes, wish, seed, waited, random):
    node, wait = chosen(nodes, wish, seed, waited)
    assert chosen(random.sample(nodes, len(nodes)), wish, seed, waited) == (node, wait)
    assert wait or node.room >= wish.count
    assert node.ceiling >= wish.count or all(other.ceiling < wish.count for other in nodes)


@given(fleets(), wishes(st.none()), KEYS, WAITS)
def test_a_warm_pool_beats_an_image_which_beats_a_build(nodes, wish, seed, waited):
    node, wait = chosen(nodes, wish, seed, waited)
    free = [other for other in nodes if other.room >= wish.count and other.holds]
    if free:
        assert node.holds and not wait
    if any(other.warm >= wish.count for other in free):
        assert node.warm >= wish.count


@given(fleets(), wishes(), KEYS)
def test_a_create_that_has_waited_takes_any_room(nodes, wish, seed):
    assert choose(nodes, wish, seed, PATIENCE).wait == all(node.room < wish.count for node in nodes)


@given(fleets(), KEYS, st.lists(st.tuples(KEYS, st.none() | KEYS), min_size=1))
def test_until_one_has_waited_a_new_image_is_built_on_one_node(nodes, template, creates):
    cold = [replace(node, holds=False, warm=0) for node in nodes]
    assert len({choose(cold, Wish(template, 1, group), seed).host for seed, group in creates}) == 1


@given(fleets(), wishes(KEYS), KEYS, KEYS, st.data())
def test_a_group_goes_to_one_node_whatever_the_load(nodes, wish, seed, other_seed, data):
    later = [replace(node, room=data.draw(st.integers(0, node.capacity)), warm=0, queued=0) for node in nodes]
    first = choose(nodes, wish, seed).host
    later = [replace(node, holds=node.holds or node.name == first) for node in later]
    assert choose(later, wish, other_seed).host == first


@given(fleets(2), KEYS, st.data())
def test_a_node_that_leaves_moves_only_its_own_keys(nodes, key, data):
    gone = data.draw(st.sampled_from(nodes))
    assert rank(key, [n for n in nodes if n is not gone]) == [n for n in rank(key, nodes) if n is not gone]


@given(fleets(2), wishes(), KEYS, WAITS)
def test_a_node_whose_template_does_not_work_is_the_last_resort(nodes, wish, seed, waited):
    nodes = [replace(node, ceiling=9, unfit=index > 0) for index, node in enumerate(nodes)]
    assert choose(nodes, wish, seed, waited).host == choose_for_program(nodes, seed) == "n0"


@pytest.mark.parametrize(
    "place",
    [
        lambda key: choose(idle(10, 20, 50), Wish("python"), key).host,
        lambda key: choose(idle(10, 20, 50), Wish("python", 1, key), "").host,
        lambda key: choose(idle(10, 20, 50, holds=False), Wish(key), "").host,
        lambda key: choose_for_program(idle(10, 20, 50), key),
        lambda key: choose_for_program(idle(10, 20, 50), "", key),
    ],
    ids=["creates", "groups", "images", "programs", "sources"],
)
def test_shares_follow_capacity(place):
    counts = Counter(place(str(number)) for number in range(4000))
    assert [counts[f"n{i}"] / 4000 for i in range(3)] == pytest.approx([1 / 8, 2 / 8, 5 / 8], abs=0.025)


@given(KEYS, st.none() | KEYS, st.permutations([0.0, 0.5, 0.95]))
def test_a_host_with_the_image_beats_one_with_most_of_its_layers(template, group, shares):
    nodes = [replace(node, layers=it) for node, it in zip(idle(9, 9, 9, holds=False), shares, strict=True)]
    wish = Wish(template, 1, group)
    assert chosen(nodes, wish, "")[0].layers == 0.95
    assert chosen([replace(node, holds=not node.layers) for node in nodes], wish, "")[0].holds


@given(KEYS, st.permutations([0.0, 0.95]))
def test_an_image_spills_to_the_host_with_its_layers(template, shares):
    full, *others = idle(9, 9, 9, holds=False)
    others = [replace(node, layers=it) for node, it in zip(others, shares, strict=True)]
    node, _ = chosen([replace(full, holds=True, room=0), *others], Wish(template), "", PATIENCE)
    assert node.layers == 0.95


@pytest.mark.parametrize("burst", [False, True])
def test_the_only_host_with_a_common_base_does_not_get_every_image(burst):
    nodes = {
        node.name: replace(node, layers=0.99 * (node.name == "n0")) for node in idle(*[400] * 4, holds=False)
    }
    for number in range(400):
        node, _ = chosen(list(nodes.values()), Wish(f"image-{number}"), "")
        nodes[node.name] = replace(node, room=node.room - 1, builds=node.builds + burst)
    first, *rest = (400 - node.room for node in nodes.values())
    assert min(rest) <= first <= (115 if burst else 140)


def test_a_burst_fills_the_fleet_and_then_queues_by_capacity():
    nodes = {node.name: node for node in idle(10, 20, 50)}
    for number in range(160):
        node, wait = chosen(list(nodes.values()), Wish("python"), str(number))
        assert wait == (number >= 80)
        nodes[node.name] = replace(node, queued=node.queued + wait, room=node.room - (not wait))
    assert [node.queued for node in nodes.values()] == [10, 20, 50]


@given(st.text())
def test_an_id_names_its_node(text):
    assert tag_of(new_sandbox_id(node_tag(text))) == node_tag(text)
    assert tag_of(new_sandbox_id()) is None
    assert tag_of(new_sandbox_id(node_tag(text)) + "/" + text) is None


RECIPES = st.none() | st.builds(
    Recipe,
    image=st.sampled_from("ab"),
    digest=st.sampled_from(["", "x", "y"]),
    setup=st.lists(st.just("true") | st.builds(Step, run=KEYS), max_size=2),
)


@given(RECIPES, RECIPES, st.integers(0, 9), st.integers(0, 9))
def test_a_change_outranks_what_it_replaces_whatever_the_clocks_say(old, new, then, now):
    before = marks.next_mark(None, None, old, then)
    after = marks.next_mark(before, before, new, now)
    assert after == before if new == old else after > before
    assert marks.describes(after, msgspec.json.decode(marks.encode(new), type=Recipe | None))


@pytest.mark.parametrize("change", [None, Recipe(image="b")])
def test_a_late_pin_does_not_undo_a_change(change):
    imported = marks.next_mark(None, None, Recipe(image="a"), 1)
    changed = marks.next_mark(imported, imported, change, 2)
    assert imported < marks.next_mark(imported, changed, Recipe(image="a", digest="x"), 3) < changed


@pytest.mark.parametrize(
    ("table", "said"),
    [
        ({"fleet": {"dns": "peers"}}, "needs api.listen"),
        ({"fleet": {"peers": ["10.0.0.7:7070"]}}, "not a daemon's URL"),
        ({"fleet": {"peers": ["http://a:7070/path"]}}, "not a daemon's URL"),
        ({"fleet": {"peers": "http://a:7070"}}, "not a list"),
        ({"fleet": {"node": "a b"}}, "not a host's name"),
        ({"api": {"tls_key": "/key"}}, "set both"),
    ],
)
def test_bad_config(table, said):
    with pytest.raises(ConfigError, match=said):
        parse_config(table)
