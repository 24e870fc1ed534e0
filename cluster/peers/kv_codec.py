"""Writes and reads the protobuf message `KvRecords` by hand, so that a record is copied once and not six times."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cluster.kv_store import Records

MOST_LAYERS = 1024  # the store keeps a bit for each

# The fields of `KvRecords`, and of an entry of its map.
_MODEL = 1
_KEY = 2
_RECORDS = 3
_MORE = 110
_LAYER = 1
_DATA = 2

_VARINT = 0
_DELIMITED = 2
_FIXED_BYTES = {1: 8, 5: 4}  # by wire type

Chunks = list[bytes | memoryview]
Field = tuple[int, int | memoryview]  # its number and its value


class KeyRecords(NamedTuple):
    key: bytes
    records: Records


def encode_records(model: str, items: Sequence[KeyRecords]) -> bytes:
    """Puts the first item in the message itself, and the others in its field `more`."""
    first, *others = items
    chunks = _delimited(_MODEL, [model.encode()]) + _encode_item(first)
    for item in others:
        chunks += _delimited(_MORE, _encode_item(item))
    return b"".join(chunks)


def decode_records(message: bytes) -> tuple[str, list[KeyRecords]]:
    """Returns the model and the items, whose records are views of the message. It raises ValueError."""
    fields = list(_fields(memoryview(message)))
    others = [_decode_item(list(_fields(value))) for value in _values(fields, _MORE)]
    return str(_last(fields, _MODEL), "utf-8"), [_decode_item(fields), *others]


def _encode_item(item: KeyRecords) -> Chunks:
    chunks = _delimited(_KEY, [item.key])
    for layer, data in item.records.items():
        entry: Chunks = [_varint(_LAYER << 3 | _VARINT), _varint(layer), *_delimited(_DATA, [data])]
        chunks += _delimited(_RECORDS, entry)
    return chunks


def _delimited(number: int, chunks: Chunks) -> Chunks:
    return [_varint(number << 3 | _DELIMITED), _varint(sum(map(len, chunks))), *chunks]


def _varint(value: int) -> bytes:
    digits = bytearray()
    while value > 0x7F:
        digits.append(value & 0x7F | 0x80)
        value >>= 7
    digits.append(value)
    return bytes(digits)


def _decode_item(fields: Sequence[Field]) -> KeyRecords:
    records = {}
    for value in _values(fields, _RECORDS):
        entry = list(_fields(value))
        layer = dict(entry).get(_LAYER, 0)
        if not isinstance(layer, int) or layer >= MOST_LAYERS:
            raise ValueError(f"a record's layer is not a number below {MOST_LAYERS}")
        records[layer] = _last(entry, _DATA)
    return KeyRecords(bytes(_last(fields, _KEY)), records)


def _values(fields: Sequence[Field], wanted: int) -> list[memoryview]:
    return [value for number, value in fields if number == wanted and isinstance(value, memoryview)]


def _last(fields: Sequence[Field], wanted: int) -> memoryview:
    values = _values(fields, wanted)
    return values[-1] if values else memoryview(b"")


def _fields(message: memoryview) -> Iterator[Field]:
    at = 0
    while at < len(message):
        tag, at = _read_varint(message, at)
        wire_type = tag & 7
        if wire_type == _VARINT:
            value, at = _read_varint(message, at)
            yield tag >> 3, value
        elif wire_type == _DELIMITED:
            length, start = _read_varint(message, at)
            at = start + length
            yield tag >> 3, message[start:at]
        elif wire_type in _FIXED_BYTES:  # a newer node's field
            at += _FIXED_BYTES[wire_type]
        else:
            raise ValueError(f"a field has the unknown wire type {wire_type}")
    if at > len(message):
        raise ValueError("the message is cut short")


def _read_varint(message: memoryview, at: int) -> tuple[int, int]:
    """Returns the number, and where it ends."""
    value = 0
    for place, digit in enumerate(message[at : at + 10]):
        value |= (digit & 0x7F) << 7 * place
        if digit < 0x80:
            return value, at + place + 1
    raise ValueError("a number doesn't end")
