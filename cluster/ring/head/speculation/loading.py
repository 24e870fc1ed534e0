"""Loads a deployment's draft model on its head."""

import asyncio
import logging

from cluster.machine.worker import Worker
from cluster.models.repository import ModelRepository
from cluster.ring.head.speculation.draft import Draft
from engines.batch import pages_for
from engines.interface import shard_parts
from topology.state import Model

log = logging.getLogger(__name__)

FIRST_RETRY_SECONDS = 10
LAST_RETRY_SECONDS = 600


async def load_draft(repository: ModelRepository, model: Model, worker: Worker) -> Draft:
    """Tries until it works. The node that has its files may be away."""
    (draft,), delay = model.drafts, FIRST_RETRY_SECONDS
    while True:
        try:
            weights = await repository.run(repository.weights, draft)
            for part in shard_parts(range(draft.layers)):  # one at a time, so that the plan's end stops it
                await repository.run(weights.fetch, part)
            shard = await repository.run(
                weights.load, range(draft.layers), pages_for(draft.context), worker.ops
            )
            vocab_size = (await repository.run(repository.weights, model)).engine.vocab_size
        except Exception as error:  # whatever it is, the deployment itself is well
            log.warning("Can't load the draft %s: %s. Trying again in %d s.", draft.name, error, delay)
            await asyncio.sleep(delay)
            delay = min(2 * delay, LAST_RETRY_SECONDS)
        else:
            log.info("%s:%s drafts for %s", draft.name, draft.precision, model.name)
            return Draft(shard, draft.context, vocab_size)
