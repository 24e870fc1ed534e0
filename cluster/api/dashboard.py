"""The dashboard's routes."""

from aiohttp import web

from cluster.peers.roster import Roster


class Dashboard:
    def __init__(self, roster: Roster) -> None:
        self._roster = roster

    def routes(self) -> list[web.RouteDef]:
        return []

    async def run(self) -> None:
        """Notes the cluster's events."""
