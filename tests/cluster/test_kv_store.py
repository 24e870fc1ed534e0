"""The store of lasting KV: what it returns is what was written, or nothing."""

import random
import shutil

import pytest

from cluster.kv_store import KvStore, layers_in, mask_of

ALL = (1 << 200) - 1


def key(number):
    return number.to_bytes(20)


def record(number, layer, size=1000):
    return random.Random(number * 1000 + layer).randbytes(size)


def write(store, number, layers, model="m"):
    store.write(model, key(number), {layer: record(number, layer) for layer in layers})


def files(folder):
    return sorted(folder.glob("kv-2/*/*"))


def test_a_keys_layers_add_up_over_writes_and_a_restart(tmp_path):
    write(KvStore(tmp_path, None), 1, [0, 1, 130])
    store = KvStore(tmp_path, None)
    write(store, 1, [1, 2])
    assert store.find("m", [key(1), key(2)]) == [mask_of([0, 1, 2, 130]), 0]
    assert store.read("m", key(1), mask_of([2, 3, 130])) == {2: record(1, 2), 130: record(1, 130)}
    assert store.find("another", [key(1)]) == [0]


def test_format_2_opens(tmp_path):
    folder = tmp_path / "kv-2/62c66a7a5dd70c31"
    folder.mkdir(parents=True)
    contents = bytes.fromhex("030000007b9f7afec12ed2a105000000a5baa825f2245c946f6e657468726565")
    (folder / f"{'ab' * 20}.a").write_bytes(contents)
    assert KvStore(tmp_path, None).read("m", b"\xab" * 20, ALL) == {1: b"one", 3: b"three"}


def test_only_the_wanted_part_of_a_file_is_read(tmp_path):
    store = KvStore(tmp_path, None)
    write(store, 1, range(10))
    records = store.read("m", key(1), mask_of([4, 5]))
    assert records == {4: record(1, 4), 5: record(1, 5)}
    assert len(records[4].obj) == 2000


def test_format_1_is_deleted(tmp_path):
    folder = tmp_path / "kv-1/62c66a7a5dd70c31"
    folder.mkdir(parents=True)
    (folder / f"{'ab' * 20}.a").write_bytes(bytes.fromhex("030000004605ae99050000008ff796096f6e657468726565"))
    store = KvStore(tmp_path, None)
    assert store.read("m", b"\xab" * 20, ALL) == {}
    store.delete_old_format()
    assert not (tmp_path / "kv-1").exists()


def test_a_full_store_evicts_the_end_of_the_conversation_that_was_used_longest_ago(tmp_path):
    store = KvStore(tmp_path, 8 * 4096)
    for number in range(8):
        write(store, number, [0])
    store.find("m", [key(number) for number in range(4, 8)])
    store.find("m", [key(number) for number in range(4)])
    for number in (8, 9):
        write(store, number, [0])
    assert store.find("m", [key(number) for number in range(10)]) == [1] * 6 + [0, 0, 1, 1]
    assert len(files(tmp_path)) == 8


def test_a_store_that_is_deleted_under_it_fills_again(tmp_path):
    store = KvStore(tmp_path, None)
    write(store, 1, [0])
    shutil.rmtree(tmp_path / "kv-2")
    write(store, 1, [0])
    assert store.read("m", key(1), 1) == {0: record(1, 0)}


def test_removing_a_model_leaves_the_others(tmp_path):
    store = KvStore(tmp_path, None)
    for model in ("m", "../n"):
        write(store, 1, [0], model)
    store.remove("m")
    assert [store.find(model, [key(1)]) for model in ("m", "../n")] == [[0], [1]]
    assert len(files(tmp_path)) == 1


@pytest.mark.parametrize("seed", range(60))
def test_no_damage_gives_a_wrong_record(tmp_path, seed):
    rng = random.Random(seed)
    store = KvStore(tmp_path, None)
    for number in range(3):
        write(store, number, [0, 2, 5])
    victim, other = rng.sample(files(tmp_path), 2)
    data = bytearray(victim.read_bytes())
    at = rng.randrange(rng.choice([36, len(data)]))
    match seed % 5:
        case 0:
            victim.write_bytes(data[:at])
        case 1:
            victim.write_bytes(data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :])
        case 2:
            victim.write_bytes(bytes(len(data)))
        case 3:
            victim.write_bytes(other.read_bytes())
        case 4:
            victim.rename(victim.with_suffix(f".{mask_of([1, 3, 6]):x}"))

    store = KvStore(tmp_path, None)
    found = [store.read("m", key(number), ALL) for number in range(3)]
    assert sorted(map(len, found)) == [0, 3, 3]
    for number, records in enumerate(found):
        assert all(data == record(number, layer) for layer, data in records.items())
        write(store, number, [0, 2, 5])
        assert layers_in(mask_of(store.read("m", key(number), ALL))) == [0, 2, 5]
