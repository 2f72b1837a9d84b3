"""A model of some `vf` operations on bytes in NumPy, with which Python itself runs a register function."""

import numpy as np


class Pointer:
    """A place in an array of bytes. Post-update changes the object, so no two names may share one."""

    def __init__(self, memory, itemsize, byte=0):
        self.memory = memory
        self.itemsize = itemsize
        self.byte = byte

    def __add__(self, elements):
        return Pointer(self.memory, self.itemsize, self.byte + elements * self.itemsize)

    def start(self, offset, post_update):
        """The first byte of an access."""
        if not post_update:
            return (self + offset).byte
        first = self.byte
        self.byte = (self + offset).byte
        return first


def _lanes(mask, register):
    return mask[:: register.itemsize]


def _in_first_lane(value, dtype):
    register = np.zeros(256, np.uint8).view(dtype)
    register[0] = value
    return register


def _blocks(pointer, mask, block_stride):
    """The bytes of each block that takes part, and which those are."""
    takes_part = mask.reshape(8, 32).any(axis=1)
    places = pointer.byte + 32 * block_stride * np.arange(8)[:, None] + np.arange(32)
    return places[takes_part], takes_part


class Vf:
    """A register is an array of 256 bytes in all, and a mask is 256 booleans."""

    @staticmethod
    def bit_cast(register, dtype):
        return np.ascontiguousarray(register).view(dtype)

    @staticmethod
    def update_mask(count, dtype):
        byte = np.arange(256)
        return (byte % dtype.itemsize == 0) & (byte // dtype.itemsize < count)

    @staticmethod
    def load_align(pointer, offset=0, dist="NORM", post_update=False, data_copy_mode=None, block_stride=1):
        if data_copy_mode:
            places, takes_part = _blocks(pointer, offset, block_stride)
            register = np.zeros((8, 32), np.uint8)
            register[takes_part] = pointer.memory[places]
            return register.ravel()
        data = pointer.memory[pointer.start(offset, post_update) + np.arange(256)]
        if dist == "BRC_B32":
            return np.tile(data[:4], 64)
        if dist == "UNPK_B16":
            return data[:128].view(np.uint16).astype(np.uint32)
        return data

    load = load_align

    @staticmethod
    def store_align(
        pointer, register, mask, offset=0, dist="NORM", post_update=False, data_copy_mode=None, block_stride=1
    ):
        data = register.view(np.uint8)
        if data_copy_mode:
            places, takes_part = _blocks(pointer, mask, block_stride)
            pointer.memory[places] = data.reshape(8, 32)[takes_part]
            return
        written = _lanes(mask, register).repeat(register.itemsize)
        if dist == "FIRST_ELEMENT_B32":
            written = np.arange(256) < 4
        if dist == "PACK_B32":
            data = register.view(np.uint16)[::2].copy().view(np.uint8)
            written = mask[::4].repeat(2)
        pointer.memory[pointer.start(offset, post_update) + np.flatnonzero(written)] = data[written]

    @staticmethod
    def store(pointer, register, count):
        size = count * pointer.itemsize
        pointer.memory[pointer.byte + np.arange(size)] = register.view(np.uint8)[:size]

    @staticmethod
    def select(a, b, mask):
        return np.where(_lanes(mask, a), a, b.view(a.dtype))

    def add(self, a, b, mask):
        return self.select(a + b.view(a.dtype), 0 * a, mask)

    def max(self, a, b, mask):
        return self.select(np.maximum(a, b.view(a.dtype)), 0 * a, mask)

    def xor(self, a, b, mask):
        return self.select(a ^ b.view(a.dtype), 0 * a, mask)

    def full(self, a, mask):
        return self.select(np.full_like(a, a[0]), 0 * a, mask)

    @staticmethod
    def reduce_sum(a, mask):
        return _in_first_lane(a[_lanes(mask, a)].sum(dtype=a.dtype), a.dtype)

    @staticmethod
    def de_interleave(a, b):
        joined = np.concatenate([a, b.view(a.dtype)])
        return joined[::2].copy(), joined[1::2].copy()

    @staticmethod
    def gt(a, b, mask):
        bits = np.zeros(256, bool)
        bits[:: a.itemsize] = (a > b.view(a.dtype)) & _lanes(mask, a)
        return bits
