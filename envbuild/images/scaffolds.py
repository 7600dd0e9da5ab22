"""Loads chains of layers into the engine as scaffolds, which keep those layers there while images are built on them."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Collection, Sequence

from envbuild.errors import EnvbuildError
from envbuild.images.blueprint import Blueprint
from envbuild.images.layers import Layer, empty_layer
from envbuild.images.loader import NOTHING_PENDING, Built, Loader, PendingLayers
from envbuild.images.sharing import LOADS_AT_ONCE, LayerChain, cuts, forks, real_layers, twins_of
from envbuild.util.locks import KeyedLock
from envbuild.util.pools import thread_pool
from envbuild.util.progress import Advance


class Scaffolds:
    """The scaffolds of one builder. Several threads may load at once, and what their chains share is loaded once."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._forks: set[LayerChain] = set()
        self._may_be_twins: Collection[LayerChain] = ()
        self._failed: set[LayerChain] = set()  # the lower parts of twins that could not be loaded
        self._by_chain: dict[LayerChain, Built] = {}
        self._chain_locks = KeyedLock()

    def expect(self, chains: Collection[LayerChain], in_one_batch: bool) -> None:
        """Take note of every chain that will be loaded. In one batch, all their downloads are under way together."""
        self._forks = forks(chains)
        engine = self._loader.engine
        # The containerd store needs each layer only once anyway, and Podman hasn't been tried with such a load.
        loads_twins = in_one_batch and not (engine.uses_containerd or engine.is_podman)
        self._may_be_twins = chains if loads_twins else ()

    def get(self, base: Blueprint, chain: LayerChain, advance: Advance = lambda count: None) -> Built:
        """Return the scaffold of a chain, loading it if there is none.

        A classic store wants a layer again for each chain that it lies on. So the chain's twins are loaded with it, and
        the layers that they have in common are read and sent once for all.
        """
        if chain in self._by_chain:
            return self._by_chain[chain]
        self._load(base, chain, advance, self._ready_twins(base, chain, advance))
        return self._by_chain[chain]

    def _ready_twins(self, base: Blueprint, chain: LayerChain, advance: Advance) -> list[LayerChain]:
        """Load a chain and its twins up to the layer in which they differ, and return the twins that can go on with it.

        A twin's failure is not this chain's. The twin's own build will meet it again.
        """
        twins = twins_of(chain, self._may_be_twins)
        if not twins:
            return []
        height = min(twins.values())
        candidates = [twin for twin in twins if twins[twin] == height and twin[:height] not in self._failed]

        def load_lower_part(twin: LayerChain) -> None:
            try:
                self._load_if_lacking(base, twin[:height], lambda count: None)
            except (EnvbuildError, OSError):
                self._failed.add(twin[:height])

        with thread_pool(1) as pool:
            loads = [pool.submit(load_lower_part, twin) for twin in candidates]
            self._load_if_lacking(base, chain[:height], advance)
        for load in loads:
            load.result()
        own_height = self._height(base, chain)
        return [twin for twin in candidates if self._height(base, twin) >= own_height]

    def _height(self, base: Blueprint, chain: LayerChain) -> int:
        """Return how many of a chain's real layers the engine has."""
        return self._loader.height(real_layers(chain, base.layers))

    def _load_if_lacking(self, base: Blueprint, chain: LayerChain, advance: Advance) -> None:
        if self._height(base, chain) < len(real_layers(chain, base.layers)):
            self._load(base, chain, advance, twins=[])

    def _load(self, base: Blueprint, chain: LayerChain, advance: Advance, twins: Sequence[LayerChain]) -> None:
        """Load a chain and its twins in parts. Each part is sent while the engine unpacks the one below."""
        has_failed = threading.Event()

        def load_part(part: LayerChain, below: PendingLayers) -> None:
            try:
                if has_failed.is_set():
                    below.wait()  # This raises the error of the failed part, before anything is sent in vain.
                self._load_together(base, [part, *(twin[: len(part)] for twin in twins)], advance, below)
                below.wait()
            except BaseException:
                has_failed.set()
                raise

        pending = NOTHING_PENDING
        with thread_pool(LOADS_AT_ONCE) as pool:
            for part in self._parts_to_load(base, chain):
                loading = pool.submit(load_part, part, pending)
                pending = PendingLayers(height=len(real_layers(part, base.layers)), wait=loading.result)
        pending.wait()

    def _load_together(
        self, base: Blueprint, chains: Sequence[LayerChain], advance: Advance, below: PendingLayers
    ) -> None:
        """Make the scaffolds of chains of one height in a single load, unless another thread has made them."""
        with contextlib.ExitStack() as locks:
            # Every thread takes the locks in this order, so no two wait for each other.
            for chain in sorted(set(chains), key=lambda chain: [layer.key for layer in chain]):
                locks.enter_context(self._chain_locks[chain])
            if lacking := [chain for chain in dict.fromkeys(chains) if chain not in self._by_chain]:
                images = [real_layers(chain, base.layers) for chain in lacking]
                scaffolds = self._loader.load_scaffolds(images, base.config, base.platform, advance, below)
                self._by_chain.update(zip(lacking, scaffolds, strict=True))

    def _parts_to_load(self, base: Blueprint, chain: LayerChain) -> list[LayerChain]:
        """Return the parts of a chain above those that the engine has already. The last is the whole chain."""
        height = self._height(base, chain)
        return [part for part in cuts(chain, self._forks) if len(real_layers(part, base.layers)) > height] or [chain]

    def empty(self, base: Blueprint) -> Built:
        """Return an image that has a base's config and none of its files."""
        key = (Layer(base.config_digest), Layer("empty"))  # No cell's chain starts like this.
        with self._chain_locks["empty"]:
            if key not in self._by_chain:
                (self._by_chain[key],) = self._loader.load_scaffolds([[empty_layer()]], base.config, base.platform)
            return self._by_chain[key]

    def remove(self, but_for: Collection[LayerChain]) -> None:
        """Remove every scaffold that none of these chains starts with. No load may be under way."""
        for chain in list(self._by_chain):
            if not any(needed[: len(chain)] == chain for needed in but_for):
                self._loader.remove(self._by_chain.pop(chain))
