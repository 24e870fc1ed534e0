"""What the fork server imports. None of it may start a thread or open a socket."""

import gc
import importlib
import os

os.environ |= {"GRPC_VERBOSITY": "NONE", "TOKENIZERS_PARALLELISM": "false"}  # as `ringlet serve` does
gc.disable()
for name in ("cluster.cli.main", "cluster.cli.banner", "cluster.config.flags", "cluster.daemon", "pytest"):
    importlib.import_module(name)
gc.freeze()
