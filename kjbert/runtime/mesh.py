"""The mesh of XLA's host devices, and arrays on it."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

AXIS = "devices"
SHARDED, REPLICATED = (
    PartitionSpec(AXIS),
    PartitionSpec(),
)  # along the first axis, or a replica each


def local_mesh(devices: int) -> Mesh:
    return Mesh(np.array(jax.local_devices(backend="cpu")[:devices]), (AXIS,))


def on_each_device(function: Callable[..., Any], mesh: Mesh, given: Any, returned: Any) -> Any:
    """`shard_map`. Unchecked, JAX adds no sum over devices to the gradient of a replica."""
    return jax.shard_map(function, mesh=mesh, in_specs=given, out_specs=returned, check_vma=False)


def place(array: np.ndarray, mesh: Mesh, spec: PartitionSpec, writable: bool) -> jax.Array:
    """Unless they are to be written, all replicas are one copy in memory."""
    sharding = NamedSharding(mesh, spec)
    array = array if writable else aligned(array)
    parts = sharding.addressable_devices_indices_map(array.shape).items()
    shards = [jax.device_put(array[part], device, may_alias=not writable) for device, part in parts]
    return jax.make_array_from_single_device_arrays(array.shape, sharding, shards)


def share(array: np.ndarray, mesh: Mesh) -> jax.Array:
    """A replicated array whose replicas all are the memory of `array`, which must be `aligned`."""
    shared = place(array, mesh, REPLICATED, writable=False)
    addresses = {shard.data.unsafe_buffer_pointer() for shard in shared.addressable_shards}
    assert addresses == {array.ctypes.data}, "JAX copied an array that the devices must share"
    return shared


def aligned(array: np.ndarray, copy: bool = False) -> np.ndarray:
    """The array in memory that XLA reads in place: for that it must start at a multiple of 64."""
    if not copy and array.flags.c_contiguous and not array.ctypes.data % 64:
        return array
    memory = np.empty(array.nbytes + 64, np.uint8)
    start = -memory.ctypes.data % 64
    result = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    result[...] = array
    return result
