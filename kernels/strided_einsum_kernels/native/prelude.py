"""Memory, lists and dictionaries for compiled code. These functions only ever run compiled.

A list is four words: its length, the address of its items, its capacity, and whether it is
`lasting`. Memory comes from a bump allocator, and is all freed when the call from Python returns.
Functions on `list[int]` move raw words, so they serve lists of any type.
"""

from __future__ import annotations

from typing import Any

LENGTH, ITEMS, CAPACITY, LASTING, LIST_WORDS = range(5)
#: The words of a call's context. Blocks from `malloc` are linked through their first words. Then
#: come the objects that the code was loaded with, those that it owns, and whether one has raised.
TOP, END, BLOCKS, LASTING_BLOCKS, HELD, OWNED, RAISED, CONTEXT_WORDS = range(8)
_BLOCK_BYTES = 1 << 16
#: What a lasting list grows by at least.
_LASTING_WORDS = 1 << 12
#: Dictionaries up to this size are searched from the start, and larger ones through a hash table.
_FEW_KEYS = 24

#: The compiler emits these itself. `peek` and `poke` take an address and a count of words from
#: it, `c_call` the name of a C function on words, and `unchecked` that of an LLVM instruction.
context: Any = object()
peek: Any = object()
poke: Any = object()
c_call: Any = object()
raw: Any = object()
unchecked: Any = object()


def allocate(words: int) -> int:
    top = peek(context(), TOP)
    if words > unchecked("sub", peek(context(), END), top) >> 3:
        top = _next_block(words)
    poke(context(), TOP, _after(top, words))
    return top  # type: ignore[no-any-return]


def _after(address: int, words: int) -> int:
    return unchecked("add", address, unchecked("shl", words, 3))  # type: ignore[no-any-return]


def _next_block(words: int) -> int:
    top = _new_block(max(words * 8, _BLOCK_BYTES), BLOCKS)
    poke(context(), END, top + max(words * 8, _BLOCK_BYTES))
    return top


def _new_block(size_bytes: int, chain: int) -> int:
    block = c_call("malloc", size_bytes + 8)
    if not block:
        raise MemoryError
    poke(block, 0, peek(context(), chain))
    poke(context(), chain, block)
    return block + 8  # type: ignore[no-any-return]


def free_blocks(chain: int, until: int) -> None:
    while (block := peek(context(), chain)) != until:
        poke(context(), chain, peek(block, 0))
        c_call("free", block)


def new_list(length: int, capacity: int) -> int:
    header = allocate(unchecked("add", capacity, LIST_WORDS))
    poke(header, LENGTH, length)
    poke(header, ITEMS, _after(header, LIST_WORDS))
    poke(header, CAPACITY, capacity)
    poke(header, LASTING, 0)
    return header


def reserve(header: int, capacity: int) -> None:
    capacity = max(
        capacity, 2 * peek(header, CAPACITY) + (_LASTING_WORDS if peek(header, LASTING) else 4)
    )
    items = (
        _new_block(8 * capacity, LASTING_BLOCKS) if peek(header, LASTING) else allocate(capacity)
    )
    c_call("memcpy", items, peek(header, ITEMS), peek(header, LENGTH) << 3)
    poke(header, ITEMS, items)
    poke(header, CAPACITY, capacity)


def append(header: int, word: int) -> None:
    length = peek(header, LENGTH)
    if length == peek(header, CAPACITY):
        reserve(header, 0)
    poke(peek(header, ITEMS), length, word)
    poke(header, LENGTH, unchecked("add", length, 1))


def extend(header: int, other: int) -> None:
    length, added = peek(header, LENGTH), peek(other, LENGTH)
    if length + added > peek(header, CAPACITY):
        reserve(header, length + added)
    target, source = _after(peek(header, ITEMS), length), peek(other, ITEMS)
    if added > 12:
        c_call("memcpy", target, source, added << 3)
    else:
        for i in range(added):
            poke(target, i, peek(source, i))
    poke(header, LENGTH, length + added)


def repeat(header: int, start: int, times: int, steps: list[int]) -> None:
    """See `markers.repeat`."""
    length, columns = peek(header, LENGTH), len(steps)
    filled = length - start
    total = start + filled * times
    if start < 0 or filled < 0 or times < 1 or filled % columns:
        raise ValueError
    if total > peek(header, CAPACITY):
        reserve(header, total)
    for step in steps:
        if abs(step) * times > 1 << 60:
            raise OverflowError
    source, moves = _after(peek(header, ITEMS), start), peek(raw(steps), ITEMS)
    end = _after(source, total - length)
    while columns == 4 and source < end:  # as most tables have
        target = _after(source, filled)
        poke(target, 0, unchecked("add", peek(source, 0), peek(moves, 0)))
        poke(target, 1, unchecked("add", peek(source, 1), peek(moves, 1)))
        poke(target, 2, unchecked("add", peek(source, 2), peek(moves, 2)))
        poke(target, 3, unchecked("add", peek(source, 3), peek(moves, 3)))
        source = _after(source, 4)
    while source < end:
        for column, step in enumerate(steps):
            poke(_after(source, filled), column, unchecked("add", peek(source, column), step))
        source = _after(source, columns)
    poke(header, LENGTH, total)


def joined(first: list[int], second: list[int]) -> int:
    header = new_list(0, len(first) + len(second))
    extend(header, raw(first))
    extend(header, raw(second))
    return header


def repeated(words: list[int], times: int) -> int:
    header = new_list(0, len(words) * max(times, 0))
    items, length = peek(header, ITEMS), len(words)
    for column, word in enumerate(words):
        for i in range(max(times, 0)):
            poke(items, unchecked("add", unchecked("mul", i, length), column), word)
    poke(header, LENGTH, peek(header, CAPACITY))
    return header


def sliced(words: list[int], start: int, stop: int) -> int:
    start = max(start + len(words), 0) if start < 0 else start
    stop = stop + len(words) if stop < 0 else min(stop, len(words))
    count = max(stop - start, 0)
    header, source = new_list(count, count), _after(peek(raw(words), ITEMS), start)
    for i in range(count):
        poke(header, LIST_WORDS + i, peek(source, i))
    return header


def pop(words: list[int], position: int) -> int:
    position += len(words) * (position < 0)
    word = words[position]
    for i in range(position + 1, len(words)):
        words[i - 1] = words[i]
    poke(raw(words), LENGTH, len(words) - 1)
    return word


def insert(words: list[int], position: int, word: int) -> None:
    words.append(word)
    for i in range(len(words) - 1, position, -1):
        words[i] = words[i - 1]
    words[position] = word


def find(items: Any, wanted: Any) -> int:
    for i, item in enumerate(items):
        if item == wanted:
            return i
    return -1


def equal(first: Any, second: Any) -> bool:
    if len(first) != len(second):
        return False
    for a, b in zip(first, second):
        if a != b:
            return False
    return True


def order(first: Any, second: Any) -> int:
    """Negative, zero or positive, as `first` sorts before, with or after `second`."""
    for a, b in zip(first, second):
        if a != b:
            return -1 if a < b else 1
    return len(first) - len(second)


def itself(item: Any) -> Any:
    return item


def least(items: Any, key: Any, sign: int) -> Any:
    """`min`, or with a negative `sign` `max`: the first of the best."""
    best, rank = items[0], key(items[0])
    for i in range(1, len(items)):
        other = key(items[i])
        if other < rank if sign > 0 else rank < other:
            best, rank = items[i], other
    return best


def in_order(items: Any, key: Any) -> Any:
    """`sorted`, which is stable: by insertion if short, and else by merging two halves."""
    items = items[:]
    if len(items) < 2:
        return items
    keys = [key(item) for item in items]
    for i in range(1, len(items)):
        item, rank, at = items[i], keys[i], i
        while at & 15 and rank < keys[at - 1]:
            items[at], keys[at], at = items[at - 1], keys[at - 1], at - 1
        items[at], keys[at] = item, rank
    width = 16
    while width < len(items):
        old, ranks = items[:], keys[:]
        for start in range(0, len(items), 2 * width):
            middle, end = min(start + width, len(items)), min(start + 2 * width, len(items))
            i, j = start, middle
            for at in range(start, end):
                pick = j if i == middle or (j < end and ranks[j] < ranks[i]) else i
                i, j = (i + 1, j) if i < middle and pick == i else (i, j + 1)
                items[at], keys[at] = old[pick], ranks[pick]
        width *= 2
    return items


def heap_push(heap: Any, item: Any) -> None:
    heap.append(item)
    at = len(heap) - 1
    while at and item < heap[at - 1 >> 1]:
        heap[at], at = heap[at - 1 >> 1], at - 1 >> 1
    heap[at] = item


def heap_pop(heap: Any) -> Any:
    first, item, at = heap[0], heap.pop(), 0
    while (child := 2 * at + 1) < len(heap):
        child += child + 1 < len(heap) and heap[child + 1] < heap[child]
        if not heap[child] < item:
            break
        heap[at], at = heap[child], child
    if heap:
        heap[at] = item
    return first


def floor_divide(a: int, b: int) -> int:
    if b <= 0:
        if b == 0:
            raise ZeroDivisionError
        a, b = -a, -b
    sign = a >> 62 >> 1
    return unchecked("udiv", a ^ sign, b) ^ sign  # type: ignore[no-any-return]


def gcd(a: int, b: int) -> int:
    while b:
        a, b = b, a % b
    return abs(a)


def isqrt(number: int) -> int:
    root = int(number**0.5)
    return root - (root * root > number)


class Table:
    """A dictionary: keys and values in order, and `slots` that hash to one more than a position."""

    def __init__(self) -> None:
        self.keys, self.values = list[int](), list[int]()
        self.slots = self.keys
        self.mask = 0

    def find(self, key: int) -> int:
        if not self.mask:
            return find(self.keys, key)
        return self.slots[self._slot(key)] - 1

    def put(self, key: int, word: int) -> None:
        if (position := self.find(key)) >= 0:
            self.values[position] = word
            return
        self.keys.append(key)
        self.values.append(word)
        count = len(self.keys)
        if count > _FEW_KEYS:
            first = count - 1
            if 2 * count > self.mask:
                self.mask, first = (1 << (4 * count).bit_length()) - 1, 0
                self.slots = [0] * (self.mask + 1)
            for i in range(first, count):
                self.slots[self._slot(self.keys[i])] = i + 1

    def _slot(self, key: int) -> int:
        slot = ((key ^ key >> 32) & 0x7FFFFFFF) * 0x9E3779B1 >> 16 & self.mask
        while self.slots[slot] and self.keys[self.slots[slot] - 1] != key:
            slot = slot + 1 & self.mask
        return slot


#: These are written out wherever they are called.
INLINED = "_after", "allocate", "append", "floor_divide", "itself"
