from dataclasses import dataclass

import pytest

from cluster.config.state_file import StateFile


@dataclass(frozen=True)
class Names:
    names: tuple[str, ...] = ()


async def test_a_write_that_failed_is_made_again(tmp_path):
    path = tmp_path / "state" / "0.json"
    state = StateFile(path, 1, Names())
    path.mkdir(parents=True)
    with pytest.raises(OSError, match=r"0\.json"):
        await state.save(Names(("a",)))
    path.rmdir()
    await state.save(Names(("a",)))
    assert StateFile(path, 1, Names()).value == Names(("a",))
