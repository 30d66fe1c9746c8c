from feeds.runtime.ray.shelf import Shelf, Shelved
from feeds.tasks.slabs import Key


def key(pool):
    return Key(0, pool, 0)


def shelf_of(pools):
    shelf = Shelf(key(0))
    for pool in range(pools):
        shelf.put(key(pool), Shelved([pool], nbytes=10))
    return shelf


def kept(shelf):
    return [held.pool for held in shelf.slabs]


def test_a_slab_goes_when_every_rank_has_passed_it():
    shelf = shelf_of(5)
    shelf.ask(0, key(3))
    shelf.tidy(awaited={1}, most_bytes=100)
    assert kept(shelf) == [0, 1, 2, 3, 4]
    shelf.ask(1, key(2))
    shelf.tidy(awaited=(), most_bytes=100)
    assert kept(shelf) == [2, 3, 4]


def test_a_rank_that_falls_far_behind_is_cut_loose():
    shelf = shelf_of(10)
    shelf.ask(1, key(0))
    shelf.ask(0, key(8))
    shelf.tidy(awaited=(), most_bytes=30)
    assert kept(shelf) == [5, 6, 7, 8, 9]
    assert not shelf.can_serve(key(1), previous=key(0))
    assert shelf.can_serve(key(5), previous=None)


def test_a_read_serves_what_comes_next_but_no_jump():
    shelf = shelf_of(1)
    assert shelf.can_serve(Key(1, 0, 0), previous=key(0))
    assert not shelf.can_serve(Key(1, 0, 0), previous=None)
