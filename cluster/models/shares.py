"""One member's share of a model's parts."""

import contextlib

from cluster.models.files import ModelFiles
from cluster.models.peer_files import PeerFiles
from cluster.models.weights import Weights
from engines.errors import ModelError
from engines.groups import Share
from engines.interface import Part
from engines.select import member_engine
from topology.state import Model


class ShareWeights(Weights):
    """A share is cut from the whole part if that is on disk. Otherwise only its own rows are read and stored."""

    def __init__(
        self, model: Model, whole: Weights, share: Share, files: ModelFiles, peers: PeerFiles | None
    ) -> None:
        self._whole = whole
        self._member = member_engine(whole.engine, share)
        super().__init__(model, self._member, files, whole.store, peers)

    def fetch(self, part: str) -> None:
        if self._has_whole(part):
            return
        self._remove_shares(part, but=self._member.stored_name(part))
        try:
            super().fetch(part)
        except ModelError:  # the original files may be gone, while a peer still has the converted part
            self._whole.fetch(part)

    def read(self, part: str) -> Part:
        if not self._has_whole(part):
            return super().read(part)
        self._remove_shares(part)
        return self._member.cut(part, self._whole.read(part), self.precision)

    def _has_whole(self, part: str) -> bool:
        return self.store.has(self._whole.engine.stored_name(part))

    def _remove_shares(self, part: str, but: str = "") -> None:
        """Deletes what earlier groups left, since shares change with the members and their speeds."""
        pattern = self.store.path(f"{self._whole.engine.stored_name(part)}-share*").name
        for path in self.store.folder.glob(pattern):
            if path.stem != but:
                with contextlib.suppress(OSError):  # Windows keeps a file that is mapped
                    path.unlink()
