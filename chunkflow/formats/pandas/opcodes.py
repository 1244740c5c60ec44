"""A look at a pickle before it is loaded, for what would take all memory or crash Python."""

import pickletools

# A tuple is hashed by recursion in C, once for each time that it holds another.
_MOST_IN_A_TUPLE = 10_000
_MARK = -1


def check_opcodes(content: bytes) -> None:
    """Raise, unless all lengths fit the pickle and no tuple is huge or deep.

    It runs the pickle on a stack of the numbers of items that hashing each object would visit.
    """
    stack: list[int] = []
    memo: dict[int, int] = {}
    for opcode, argument, _ in pickletools.genops(content):
        name = opcode.name
        if name.endswith(("PUT", "MEMOIZE")):
            if (number := len(memo) if argument is None else argument) > len(content):
                raise ValueError(f"it numbers an object {number:,}")
            memo[number] = stack[-1]
        elif name.endswith("GET") or name == "DUP":
            stack.append(stack[-1] if argument is None else memo[argument])
        elif name == "MARK":
            stack.append(_MARK)
        elif name.startswith("EXT"):  # these name what another library has registered
            raise ValueError("it uses an extension code")
        elif name == "FRAME" and (argument or 0) > len(content):
            raise ValueError("it is truncated")
        else:
            count = 1 + sum(_operands(opcode, stack))
            if "TUPLE" in name and count > _MOST_IN_A_TUPLE:
                raise ValueError(f"it has a tuple of over {_MOST_IN_A_TUPLE:,} items")
            is_filled = name.startswith(("APPEND", "SETITEM", "ADDITEMS", "LIST", "DICT"))
            stack += [1 if is_filled else count] * len(opcode.stack_after)


def _operands(opcode: pickletools.OpcodeInfo, stack: list[int]) -> list[int]:
    wanted, found = opcode.stack_before, []
    if pickletools.markobject in wanted:
        while (item := stack.pop()) != _MARK:
            found.append(item)
        wanted = wanted[: wanted.index(pickletools.markobject)]
    return found + [max(0, stack.pop()) for _ in wanted]
