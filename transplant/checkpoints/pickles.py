"""Reads a pickle as data, without importing or calling anything that it names.

A pickle is a program for a small stack machine. This module runs that program, but where the real unpickler would
call a class or a function, it records the call as an `InertObject`. Other modules recognize the calls that they
know, such as those that build tensors.
"""

import mmap
import pickletools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, BinaryIO, cast


@dataclass(eq=False, repr=False, slots=True)
class InertObject:
    """Represents a class or a function that a pickle names, or the result of calling one.

    Attributes:
        name: The dotted name, such as "collections.OrderedDict".
        args: The arguments of the call, or None for the class or function itself.
        state: What the pickle passes to `__setstate__`, which is usually the object's attributes.
        items: What the pickle assigns with `object[key] = value`.
        elements: What the pickle appends to it.
    """

    name: str
    args: tuple[Any, ...] | None = None
    state: Any = None
    items: dict[Any, Any] = field(default_factory=dict)
    elements: list[Any] = field(default_factory=list)


# These opcodes push a fixed value, and those in `_LITERALS` push their own argument.
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
    *("STRING", "BINSTRING", "SHORT_BINSTRING", "UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"),
    *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"),
}


class InertUnpickler:
    """Reads the next pickle from a stream. The constructor does the work.

    `pickle.Unpickler` with a strict `find_class` would not be safe enough. It allocates whatever a length or a
    memo index claims, sets attributes on what `find_class` returns, and overflows the C stack when it hashes a
    deep tuple.

    Attributes:
        value: The pickled value. Sets are read as lists.
        objects: All calls in it, in the order in which they were made.
    """

    def __init__(self, stream: BinaryIO | mmap.mmap, persistent: Callable[[Any], object] = lambda _: None) -> None:
        """Read up to the pickle's end. `persistent` resolves references to data outside it, which are storages."""
        self.objects: list[InertObject] = []
        self._persistent = persistent
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}
        for opcode, argument, _ in pickletools.genops(cast(BinaryIO, stream)):
            self._execute(opcode.name, argument)
        self.value = self._stack.pop()

    def _execute(self, opcode: str, argument: Any) -> None:
        """Execute one instruction. `pickletools` documents what each opcode does."""
        stack = self._stack
        if opcode in _LITERALS or opcode in _CONSTANTS:
            stack.append(_CONSTANTS.get(opcode, argument))
            return
        match opcode:
            case "BINPUT" | "LONG_BINPUT" | "PUT" | "MEMOIZE":
                self._memo[len(self._memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET" | "GET":
                stack.append(self._memo[argument])
            case "MARK":
                self._marks.append(len(stack))
            case "TUPLE":
                stack.append(tuple(self._pop_to_mark()))
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(self._pop(int(opcode[-1]))))
            case "REDUCE" | "NEWOBJ":
                function, args = self._pop(2)
                self._call(function, args)
            case "NEWOBJ_EX":
                function, args, _keywords = self._pop(3)
                self._call(function, args)
            case "BINPERSID" | "PERSID":
                stack.append(self._persistent(argument or stack.pop()))
            case "EMPTY_LIST" | "EMPTY_SET":
                stack.append([])
            case "LIST" | "FROZENSET":
                stack.append(self._pop_to_mark())
            case "APPEND" | "APPENDS" | "ADDITEMS":
                added = self._pop(1) if opcode == "APPEND" else self._pop_to_mark()
                elements = stack[-1].elements if isinstance(stack[-1], InertObject) else stack[-1]
                elements.extend(added)
            case "EMPTY_DICT" | "DICT":
                stack.append(_dict_from_flat(self._pop_to_mark() if opcode == "DICT" else []))
            case "SETITEM" | "SETITEMS":
                pairs = _dict_from_flat(self._pop(2) if opcode == "SETITEM" else self._pop_to_mark())
                items = stack[-1].items if isinstance(stack[-1], InertObject) else stack[-1]
                items.update(pairs)
            case "GLOBAL":
                stack.append(InertObject(argument.replace(" ", ".")))
            case "STACK_GLOBAL":
                stack.append(InertObject(".".join(self._pop(2))[:1000]))
            case "EXT1" | "EXT2" | "EXT4":
                stack.append(InertObject(f"extension {argument}"))
            case "INST":
                self._call(InertObject(argument.replace(" ", ".")), self._pop_to_mark())
            case "OBJ":
                function, *args = self._pop_to_mark()
                self._call(function, args)
            case "BUILD":
                state = stack.pop()
                stack[-1].state = state
            case "POP" if not self._marks or self._marks[-1] < len(stack):
                stack.pop()
            case "POP" | "POP_MARK":
                self._pop_to_mark()
            case "DUP":
                stack.append(stack[-1])
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                raise ValueError(f"the pickle instruction {opcode} needs data from outside the file")

    def _pop(self, count: int) -> list[Any]:
        """Remove the top `count` values from the stack, and return them in the order in which they were pushed."""
        return [self._stack.pop() for _ in range(count)][::-1]

    def _pop_to_mark(self) -> list[Any]:
        """Remove and return the values that were pushed since the last MARK."""
        return self._pop(len(self._stack) - self._marks.pop())

    def _call(self, function: InertObject, args: object) -> None:
        """Push a record of the call, in place of its result."""
        self.objects.append(InertObject(function.name, tuple(cast(Iterable[object], args))))
        self._stack.append(self.objects[-1])


def _dict_from_flat(values: list[object]) -> dict[object, object]:
    """Build a dict from [key, value, key, value, ...]. A key other than a string or an integer is replaced."""
    keys = [key if isinstance(key, str | int) else InertObject("key") for key in values[::2]]
    return dict(zip(keys, values[1::2], strict=True))


def entries_of(node: object) -> dict[Any, Any]:
    """Return the items of a pickled mapping of any class, or else the attributes of a pickled object."""
    if not isinstance(node, InertObject):
        return node if isinstance(node, dict) else {}
    first_argument = node.args[0] if node.args else None
    if node.name == "collections.OrderedDict":
        if node.items:
            return node.items
        # Python 2 passed the items to the constructor, as a list of pairs.
        return _dict_from_flat([part for pair in first_argument or () for part in pair])
    state = node.state
    if isinstance(state, tuple) and len(state) == 2:  # A class with `__slots__` has the state (attributes, slots).
        state = state[0] or state[1]
    for candidate in (node.items, state, first_argument):
        if isinstance(candidate, dict) and candidate:
            return candidate
    return {}
