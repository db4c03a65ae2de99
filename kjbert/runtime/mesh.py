"""Builds the mesh of XLA's CPU devices, and places NumPy arrays on it."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

AXIS = "devices"
SHARDED, REPLICATED = PartitionSpec(AXIS), PartitionSpec()  # sharded along the first axis


def local_mesh(devices: int) -> Mesh:
    """Return a one-dimensional mesh of this process's first `devices` CPU devices."""
    return Mesh(np.array(jax.local_devices(backend="cpu")[:devices]), (AXIS,))


def on_each_device(function: Callable[..., Any], mesh: Mesh, inputs: Any, outputs: Any) -> Any:
    """Return `shard_map` of `function` with these specs. It sums no gradient over the devices."""
    return jax.shard_map(function, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False)


def place(array: np.ndarray, mesh: Mesh, spec: PartitionSpec, writable: bool) -> jax.Array:
    """Put `array` on the mesh. Unless it is `writable`, all replicas share one copy in memory."""
    sharding = NamedSharding(mesh, spec)
    array = array if writable else aligned(array)
    parts = sharding.addressable_devices_indices_map(array.shape).items()
    shards = [jax.device_put(array[part], device, may_alias=not writable) for device, part in parts]
    return jax.make_array_from_single_device_arrays(array.shape, sharding, shards)


def share(array: np.ndarray, mesh: Mesh) -> jax.Array:
    """Return a replicated array that uses the memory of `array`, which must be `aligned`."""
    shared = place(array, mesh, REPLICATED, writable=False)
    addresses = {shard.data.unsafe_buffer_pointer() for shard in shared.addressable_shards}
    assert addresses == {array.ctypes.data}, "JAX copied an array that the devices must share"
    return shared


def aligned(array: np.ndarray, copy: bool = False) -> np.ndarray:
    """Return `array`, or a copy of it, aligned to 64 bytes so that XLA can read it in place."""
    if not copy and array.flags.c_contiguous and not array.ctypes.data % 64:
        return array
    memory = np.empty(array.nbytes + 64, np.uint8)
    start = -memory.ctypes.data % 64
    result = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    result[...] = array
    return result
