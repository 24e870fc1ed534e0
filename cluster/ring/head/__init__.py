"""The first stage: the scheduler, the sampler and speculative decoding."""
