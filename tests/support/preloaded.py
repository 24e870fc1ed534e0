"""What the fork server imports. None of it may start a thread or open a socket."""

import functools
import gc
import hashlib
import importlib
import os

from tests.support.forked import KEY

os.environ |= {"GRPC_VERBOSITY": "NONE", "TOKENIZERS_PARALLELISM": "false"}  # as `ringlet serve` does
gc.disable()
for name in ("cluster.cli.main", "cluster.cli.banner", "cluster.config.flags", "cluster.daemon", "pytest"):
    importlib.import_module(name)
hashlib.scrypt = functools.cache(hashlib.scrypt)  # it is slow on purpose, and most daemons have one key
importlib.import_module("cluster.peers.trust").Trust(KEY)
importlib.import_module("engines.backends.core.ops").instruction_sets()
gc.freeze()
