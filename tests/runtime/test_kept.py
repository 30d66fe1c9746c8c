import numpy as np

from feeds.core.errors import DataError
from feeds.core.tally import Tally
from feeds.order.dealing import Seating
from feeds.runtime.ray.kept import Kept, KeptRounds
from feeds.tasks.rounds import Header, Key, Round


def key(window):
    return Key(0, window)


def holding(windows):
    kept = KeptRounds(key(0))
    for window in range(windows):
        kept.put(Round(Header(key=key(window), next_key=key(window + 1), nbytes=10), [window]))
    return kept


def held(kept):
    return [one.window for one in kept.rounds]


def test_a_round_goes_when_every_rank_has_passed_it():
    kept = holding(5)
    kept.ask(0, key(0), key(3))
    kept.tidy(awaited={1}, most_bytes=100, spare=0)
    assert held(kept) == [0, 1, 2, 3, 4]
    kept.ask(1, key(0), key(2))
    kept.tidy(awaited=(), most_bytes=100, spare=1)
    assert held(kept) == [1, 2, 3, 4]
    kept.tidy(awaited=(), most_bytes=100, spare=0)
    assert held(kept) == [2, 3, 4]


def test_a_rank_that_falls_far_behind_is_cut_loose():
    kept = holding(10)
    kept.ask(1, key(0), key(0))
    kept.ask(0, key(0), key(8))
    kept.tidy(awaited=(), most_bytes=30, spare=0)
    assert held(kept) == [5, 6, 7, 8, 9]
    assert not kept.is_to_come(key(1))
    assert kept.is_to_come(key(10))


def test_a_node_is_dealt_the_blocks_of_its_run_and_their_neighbours(monkeypatch):
    pools = np.array([[800, 0, 800]] * 4)
    header = Header(key=key(0), next_key=key(1), rows=3200, pools=pools, blocks=32)
    monkeypatch.setattr("feeds.runtime.ray.kept.address_of", lambda block: (block,))
    kept, seating = Kept(Round(header, range(32))), Seating(256, 8)
    assert [list(kept.dealt_to(rank, seating)[1]) for rank in (0, 83, 255)] == [
        [0, 1],
        [9, 10, 11],
        [30, 31],
    ]


def test_late_news_from_a_relay_only_moves_a_loader_on_within_its_reading():
    kept = KeptRounds(key(0))
    kept.ask(0, key(0), key(5))
    kept.ask(1, key(0), key(2))
    for member, origin, reached in [(1, 0, 1), (1, 3, 4), (1, 0, 6), (2, 0, 4)]:
        kept.move_on(member, key(origin), key(reached))
    assert kept.places == {0: (key(0), key(5)), 1: (key(0), key(2))}
    kept.move_on(1, key(0), key(4))
    assert kept.places[1] == (key(0), key(4))


def test_an_empty_round_gives_its_place_and_its_tally_to_the_next():
    kept = KeptRounds(key(0))
    kept.put(Round(Header(key=key(0), next_key=key(0), tally=Tally(bytes_read=5)), []))
    assert kept.is_behind
    kept.put(Round(Header(key=key(0), next_key=key(1), rows=3, tally=Tally(bytes_read=2)), []))
    header = kept.rounds[key(0)].round.header
    assert (header.rows, header.tally.bytes_read) == (3, 7)


def test_an_error_stands_where_the_ranks_will_ask():
    kept, inside = KeptRounds(key(0)), Key(0, 0, offset=40)
    kept.put(Round(Header(key=key(0), next_key=inside, rows=40), []))
    kept.put(Round(Header(key=key(0), next_key=key(0), error=DataError("cut")), []))
    assert [bool(kept.rounds[one].round.header.error) for one in (key(0), inside)] == [False, True]


def test_an_error_after_another_dealers_window_keeps_its_key():
    kept = holding(1)
    kept.put(Round(Header(key=key(2), next_key=key(2), error=DataError("cut")), []))
    assert held(kept) == [0, 2]
