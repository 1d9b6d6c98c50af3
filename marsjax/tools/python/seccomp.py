"""A seccomp filter under which a process can start threads but no other process.

RLIMIT_NPROC cannot do this, since it does not bind root. With one process, its memory limit is
also the whole sandbox's.
"""

import errno
import platform
import struct

from marsjax.errors import require

# By machine: its audit number, clone's number, and the calls that are refused outright. Those are
# fork and vfork, unshare, and System V's shared memory and queues, which no memory limit counts.
_MACHINES = {
    "x86_64": (0xC000003E, 56, (57, 58, 272, 29, 68)),
    "aarch64": (0xC00000B7, 220, (97, 194, 186)),
}
_CLONE3, _CLONE_THREAD, _X32_CALLS = 435, 0x10000, 0x40000000
# BPF's opcodes, the offsets of a system call's fields, and seccomp's verdicts.
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT = 0, 4, 16
_ALLOW, _FAIL = 0x7FFF0000, 0x00050000


def single_process_filter() -> bytes:
    """Returns the filter for this machine, as the BPF program that bubblewrap reads."""
    require(platform.machine() in _MACHINES, f"no process limit for {platform.machine()}")
    architecture, clone, refused_calls = _MACHINES[platform.machine()]
    # An instruction is (opcode, how many to skip if true, how many to skip if false, operand).
    refuse = _RETURN, 0, 0, _FAIL | errno.EPERM
    program = [(_LOAD, 0, 0, _ARCHITECTURE), (_IF_EQUAL, 1, 0, architecture), refuse]
    program += [(_LOAD, 0, 0, _NUMBER), (_IF_AT_LEAST, 0, 1, _X32_CALLS), refuse]
    for call in refused_calls:
        program += [(_IF_EQUAL, 0, 1, call), refuse]
    # A filter cannot read clone3's flags; told that it is absent, the C library uses clone.
    program += [(_IF_EQUAL, 0, 1, _CLONE3), (_RETURN, 0, 0, _FAIL | errno.ENOSYS)]
    # clone may only start a thread.
    program += [(_IF_EQUAL, 0, 3, clone)]
    program += [(_LOAD, 0, 0, _FIRST_ARGUMENT), (_IF_ANY_BIT, 1, 0, _CLONE_THREAD), refuse]
    program += [(_RETURN, 0, 0, _ALLOW)]
    return b"".join(struct.pack("=HBBI", *instruction) for instruction in program)
