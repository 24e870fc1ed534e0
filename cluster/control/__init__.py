"""What the cluster should run: the catalog, the coordinator, and fetching layers ahead."""
