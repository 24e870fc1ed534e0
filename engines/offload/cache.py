"""The experts of one shard that are in memory."""


class ExpertCache:
    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.hits = self.misses = 0
