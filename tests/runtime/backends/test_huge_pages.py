import queue

from clikart_trt.backends import huge_pages


def test_only_new_memory_of_our_own_without_holes_is_moved(monkeypatch, tmp_path):
    assert huge_pages._filled() or not huge_pages._MAPS.exists()
    moved, maps = queue.SimpleQueue(), tmp_path / "smaps"
    monkeypatch.setattr(huge_pages, "_MAPS", maps)
    monkeypatch.setattr(huge_pages, "_move", moved.put)
    entry = "{0}00000-{0}fa000 rw-p 00000000 {1} 0\nSize: 1000 kB\nRss:   {2} kB\n".format
    maps.write_text(old := entry(1, "00:00", 1000))
    with huge_pages.moving_to_huge_pages():
        new = entry(2, "fe:01", 1000), entry(3, "00:00", 900), entry(4, "00:00", 300)
        maps.write_text("".join([old, *new]))
    assert moved.get(timeout=10) == {(0x300000, 0x3FA000)}
