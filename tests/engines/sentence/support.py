import itertools

from engines.backends.devices import open_backend
from engines.batch import pages_for
from engines.precision import Precision
from tests.support.shards import Ring, convert_whole, load_shard, span


def results(engine, prompts, precision=Precision.F32, kernels="auto", cuts=()):
    """Each prompt's vector or score, from one batch."""
    backend = open_backend("cpu", 1, kernels)
    each = pages_for(max(map(len, prompts)))

    def read(part):
        return convert_whole(engine, part, precision)

    ring = Ring(
        load_shard(engine, range(*bounds), read, precision, each * len(prompts), backend)
        for bounds in itertools.pairwise([0, *cuts, engine.layers])
    )
    spans = [
        span(0, len(prompt), range(slot * each, (slot + 1) * each), wanted=1, slot=slot)
        for slot, prompt in enumerate(prompts)
    ]
    return ring.run([token for prompt in prompts for token in prompt], *spans)
