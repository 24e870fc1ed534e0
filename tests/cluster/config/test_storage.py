import os
import subprocess
import sys

from cluster.models.store import PartCache

WRITER = """
import sys
from pathlib import Path
from cluster.config.storage import replacing
with replacing(Path(sys.argv[1])) as file:
    file.write(b"part")
    print(flush=True)
    input()
"""


def test_a_start_deletes_what_a_killed_writer_left_and_spares_a_live_ones(tmp_path):
    folder = tmp_path / "weights-1/model"

    def writing(name):
        pipe = subprocess.PIPE
        process = subprocess.Popen([sys.executable, "-c", WRITER, folder / name], stdin=pipe, stdout=pipe)
        process.stdout.readline()
        return process

    with writing("killed") as killed, writing("live") as live:
        killed.kill()
        killed.wait()
        assert len(list(folder.glob("*.partial"))) == 2
        PartCache(tmp_path, "weights", threads=1)
        live.communicate(b"\n")
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == {"live": b"part"}


def test_the_releases_unlocked_file_is_deleted_only_once_nothing_writes_to_it(tmp_path):
    folder = tmp_path / "weights-1/model"
    folder.mkdir(parents=True)
    live = folder / "layer-0.safetensors.k3j_x9ab.partial"
    abandoned = folder / "layer-1.safetensors.a0b1c2d3.partial"
    live.touch()
    abandoned.touch()
    an_hour_ago = live.stat().st_mtime - 3600
    os.utime(abandoned, (an_hour_ago, an_hour_ago))
    PartCache(tmp_path, "weights", threads=1)
    assert list(folder.iterdir()) == [live]
