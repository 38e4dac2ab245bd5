"""The set of devices that a model runs on: placement of arrays, `pmap` and collectives."""

import functools
import math
import threading
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxrec.data.array_utils import iter_slices
from jaxrec.distributed import multihost
from jaxrec.distributed.forking import check_not_forked
from jaxrec.distributed.hardware import Hardware
from jaxrec.distributed.sharded_table import ShardedTable, is_sharded
from jaxrec.errors import InputError

AXIS = "batch"
MAX_TABLE_MEMORY_FRACTION = 0.5  # Tables that would take more of a device's memory are sharded.
GATHER_CHUNK_BYTES = 1 << 28
# Devices that receive two threads' programs in different orders would deadlock.
_DISPATCH_LOCK = threading.RLock()


@dataclass(frozen=True)
class Devices:
    """The devices over which each batch is sharded.

    Attributes:
        members: JAX devices. Defaults to all devices of all hosts.
        shard_tables: Whether to shard the rows of embedding tables too. By default they are sharded if
            they would take over half of one device's memory.
    """

    members: Sequence[Any] = field(default_factory=jax.devices)
    shard_tables: bool | None = None

    def __post_init__(self) -> None:
        check_not_forked()
        object.__setattr__(self, "members", tuple(sorted(self.members, key=lambda x: x.process_index)))
        local_count = len(self._local_indices)
        if not local_count or len(self) not in (local_count, local_count * jax.process_count()):
            raise InputError(
                f"`devices` must be devices of this host, or equally many of every host; got {list(self.members)}."
            )

    @classmethod
    def from_devices(cls, devices: "Sequence[Any] | Devices | None") -> "Devices":
        """Converts a sequence of JAX devices, or None for all, to `Devices`."""
        check_not_forked()
        return devices if isinstance(devices, Devices) else cls() if devices is None else cls(devices)

    def __len__(self) -> int:
        return len(self.members)

    @cached_property
    def local(self) -> Self:
        """The devices of this host."""
        return replace(self, members=self.members[self._local_indices.start : self._local_indices.stop])

    @cached_property
    def _local_indices(self) -> range:
        hosts, host = [device.process_index for device in self.members], jax.process_index()
        return range(bisect_left(hosts, host), bisect_right(hosts, host))

    @cached_property
    def hardware(self) -> Hardware:
        device = self.local.members[0]
        major, dot, _ = str(getattr(device, "compute_capability", "")).partition(".")
        return Hardware(device.platform, int(major) if dot else 0, device)

    @property
    def is_single_cpu(self) -> bool:
        """Whether NumPy would use the same hardware, and could thus replace a program that is slow to compile."""
        return len(self) == 1 and self.hardware.platform == "cpu"

    @cached_property
    def memory_bytes(self) -> float:
        """Bytes of memory on each device; infinite on a CPU, where sharding would save nothing."""
        return (self.local.members[0].memory_stats() or {}).get("bytes_limit", math.inf)

    def describe(self) -> dict[str, Any]:
        host_count = len(self) // len(self.local)
        return {"device": self.members[0].device_kind, "devices": len(self), "hosts": host_count}

    def get_shard_size(self, row_count: int) -> int:
        """Returns the rows on each device when `row_count` rows are padded and sharded."""
        return -(-row_count // len(self))

    def get_host_slice(self, row_count: int) -> slice:
        """Returns this host's slice of a batch of `row_count` rows."""
        shard_size = self.get_shard_size(row_count)
        return slice(self._local_indices.start * shard_size, self._local_indices.stop * shard_size)

    def select_tables_to_shard(
        self, params: dict[str, Any], names: Iterable[str], copy_count: int = 1
    ) -> tuple[str, ...]:
        """Returns all or none of the table `names`, by whether `copy_count` copies of them fit one device."""
        tables = {name: params[name] for name in names if name in params}
        byte_count = 4 * copy_count * sum(math.prod(table.shape) for table in tables.values())
        is_large = byte_count > MAX_TABLE_MEMORY_FRACTION * self.memory_bytes
        should_shard = is_large if self.shard_tables is None else self.shard_tables
        return tuple(tables) if should_shard and len(self) > 1 else ()

    def split_tables(self, params: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
        """Returns `params` with the tables in `names` converted to `ShardedTable`. Takes JAX or NumPy arrays."""
        return params | {name: self.split_table(params[name]) for name in names if name in params}

    def split_table(self, table: Any) -> ShardedTable:
        host_rows, xp = self.get_host_slice(len(table)), table.__array_namespace__()
        rows = table[host_rows]
        rows = xp.pad(rows, [(0, host_rows.stop - host_rows.start - len(rows))] + [(0, 0)] * (rows.ndim - 1))
        return ShardedTable(rows.reshape(len(self.local), -1, *rows.shape[1:]), len(table), AXIS)

    def whole(self, tree: Any) -> Any:
        """Replaces each `ShardedTable` in `tree` by one host array. All hosts must call it."""

        def gather(table: ShardedTable) -> np.ndarray:
            local = np.array(table.rows)
            if len(self) == len(local):
                return np.asarray(replace(table, rows=local))
            rows = np.empty((len(self), *local.shape[1:]), local.dtype)
            # The gather passes through device memory, which cannot hold the full table.
            for chunk in iter_slices(local.shape[1], max(1, GATHER_CHUNK_BYTES // rows[:, 0].nbytes)):
                rows[:, chunk] = np.concatenate(multihost.gather_from_hosts(local[:, chunk]))
            return np.asarray(replace(table, rows=rows))

        return jax.tree.map(lambda x: gather(x) if is_sharded(x) else x, tree, is_leaf=is_sharded)

    def replicate(self, tree: Any) -> Any:
        """Copies arrays to every device without adding a device axis. A `ShardedTable` stays sharded."""
        return jax.device_put(tree, self._get_shardings(tree))

    def create(self, function: Callable, *arguments: Any) -> Any:
        """Returns `replicate(function(*arguments))` without holding a full `ShardedTable` on any device."""
        shardings, structure = jax.tree.flatten(self._get_shardings(jax.eval_shape(function, *arguments)))
        return _jit_with_shardings(function, structure, tuple(shardings))(*self.replicate(arguments))

    def create_abstract(self, function: Callable, *arguments: Any) -> Any:
        """Returns the shapes and shardings of `create(function, *arguments)`."""
        shapes = jax.eval_shape(function, *arguments)

        def attach(sharding: NamedSharding, node: Any) -> Any:
            return jax.tree.map(lambda x: x.update(sharding=sharding), node)

        return jax.tree.map(attach, self._get_shardings(shapes), shapes)

    def allocate_scratch(self, row_count: int, column_count: int) -> ShardedTable:
        """Allocates a float32 matrix on each device for donation. New allocations incur page faults."""
        zeros = jnp.zeros(
            (len(self.local), row_count, column_count), jnp.float32, device=self._get_sharding(AXIS)
        )
        return ShardedTable(zeros, len(self) * row_count, AXIS)

    def shard(self, tree: Any, axis: int = 0, row_count: int | None = None) -> Any:
        """Splits `axis` of host arrays over a new leading device axis, padding with rows of -1.

        Args:
            tree: Host arrays.
            axis: The batch axis.
            row_count: The size of the global batch if the arrays hold only this host's slice; None if they hold
                all.
        """

        def shard_array(x: np.ndarray) -> np.ndarray:
            shard_size = self.get_shard_size(row_count or x.shape[axis])
            x = x if row_count else x[(slice(None),) * axis + (self.get_host_slice(x.shape[axis]),)]
            if padding_count := shard_size * len(self.local) - x.shape[axis]:
                widths = [(0, padding_count if index == axis else 0) for index in range(x.ndim)]
                x = np.pad(x, widths, constant_values=-1)
            x = x.reshape(*x.shape[:axis], len(self.local), shard_size, *x.shape[axis + 1 :])
            return np.moveaxis(x, axis, 0) if axis else x

        return jax.tree.map(shard_array, tree)

    def distribute(self, tree: Any, is_split: Callable[[Any], bool]) -> Any:
        """Transfers the first argument of `map`, sharding subtrees that satisfy `is_split` and copying others."""
        shards = jax.tree.map(
            lambda x: self.shard(x) if is_split(x) else self.broadcast(x), tree, is_leaf=is_split
        )
        return self.put_shards(shards)

    def put_shards(self, tree: Any) -> Any:
        """Transfers host arrays that have a leading device axis, such as those of `shard` and `broadcast`."""
        return jax.device_put(tree, self._get_sharding(AXIS))

    def broadcast(self, x: Any) -> np.ndarray:
        """Broadcasts a host array over a new leading device axis."""
        return np.broadcast_to(x, (len(self.local), *np.shape(x)))

    def _get_sharding(self, *axes: str) -> NamedSharding:
        return NamedSharding(Mesh(np.array(self.local.members), (AXIS,)), PartitionSpec(*axes))

    def _get_shardings(self, tree: Any) -> Any:
        return _select_by_sharding(tree, self._get_sharding(AXIS), self._get_sharding())

    def map(self, function: Callable, *, updates: bool = False, donate: bool = False) -> Callable:
        """Compiles `function(shard, *shared)` to run on each device's shard of the batch and tables.

        The result has the method `lower`, which takes the same arguments.

        Args:
            function: It may use `sum_over_devices`, `concatenate_over_devices` and `get_global_row_indices`.
            updates: Whether `function` returns the updated first shared argument and a replicated result.
                Neither gets a device axis.
            donate: Whether the result may reuse the memory of the first shared argument.
        """

        def run_flat(shard: tuple[Any], *shared: Any) -> Any:
            result = function(*shard, *shared)
            return (tuple(jax.tree.leaves(result[0])), result[1]) if updates else result

        @functools.cache
        def get_pmapped(structure: Any) -> Any:
            shared = jax.tree.unflatten(structure, [0] * structure.num_leaves)
            # On several hosts pmap hashes the result's axes. And unless the shard is wrapped, it mixes up those
            # of the arguments when there are as many arrays as arguments.
            output_axes = tuple(
                0 if is_sharded(x) else None for x in jax.tree.leaves(shared[0], is_leaf=is_sharded)
            )
            return jax.pmap(
                run_flat,
                AXIS,
                in_axes=((0,), *_select_by_sharding(shared, 0, None)),
                out_axes=(output_axes, None) if updates else 0,
                devices=self.members,
                donate_argnums=(1,) if donate else (),
            )

        def run(shard: Any, *shared: Any) -> Any:
            with _DISPATCH_LOCK if len(self) > 1 else nullcontext():
                result = get_pmapped(jax.tree.structure(shared))((shard,), *shared)
            if not updates:
                return result
            return jax.tree.unflatten(jax.tree.structure(shared[0]), result[0]), result[1]

        def lower(shard: Any, *shared: Any) -> jax.stages.Lowered:
            return get_pmapped(jax.tree.structure(shared)).lower((shard,), *shared)

        run.lower = lower  # type: ignore[attr-defined]
        return run


def _select_by_sharding(tree: Any, sharded: Any, other: Any) -> Any:
    return jax.tree.map(lambda node: sharded if is_sharded(node) else other, tree, is_leaf=is_sharded)


@functools.lru_cache(maxsize=16)
def _jit_with_shardings(function: Callable, structure: Any, shardings: tuple[NamedSharding, ...]) -> Callable:
    return jax.jit(function, out_shardings=jax.tree.unflatten(structure, shardings))


def sum_over_devices(tree: Any) -> Any:
    """Sums arrays over devices. The gradient of a `ShardedTable` is already summed, and is returned unchanged."""
    if lax.axis_size(AXIS) == 1:  # A one-device collective would copy.
        return tree
    leaves, structure = jax.tree.flatten(tree, is_leaf=is_sharded)
    sums = iter(lax.psum([leaf for leaf in leaves if not is_sharded(leaf)], AXIS))
    return jax.tree.unflatten(structure, [leaf if is_sharded(leaf) else next(sums) for leaf in leaves])


def concatenate_over_devices(tree: Any) -> Any:
    """Concatenates the arrays of all devices along their first axis."""
    return tree if lax.axis_size(AXIS) == 1 else lax.all_gather(tree, AXIS, tiled=True)


def get_global_row_indices(shard_size: int) -> Array:
    """Returns the indices of this device's rows in the global batch."""
    return lax.axis_index(AXIS) * shard_size + jnp.arange(shard_size)
