from tests.support.cluster import Cluster
from tests.support.models import tiny_llama


def test_each_node_reports_its_own_part_and_a_recovery(tmp_path):
    folder = tiny_llama(tmp_path / 'ti"ny', max_position_embeddings=4096)
    with Cluster(tmp_path) as cluster:
        cluster.start("a", "--model", folder, "--memory", "2G")
        cluster.start("b", "--memory", "1500M", join="a")
        head, entry = cluster.ready(2, "a", "b")
        for _ in range(2):
            entry.complete([7] * 40, 10)
        ours, theirs = entry.metrics(), head.metrics()
        counts = ["first_token_seconds_count", "token_seconds_count", "generated_tokens_total"]
        counts += ["prompt_tokens_total", "cached_tokens_total", "recoveries_total"]
        assert [ours[name] for name in counts] == [2, 18, 20, 80, 32, 0]
        assert not any(theirs[name] for name in counts) and ours["nodes"] == 2
        assert theirs["pages"] > theirs["cached_pages"] > 0 == ours["pages"] == theirs["waiting_requests"]
        assert ours["stage_busy_seconds_total"] > 0 < ours["stage_frames_total"]

        entry.wait_covered(2)
        chunks = iter(entry.complete([7], 2000, temperature=1, stream=True))
        next(chunks)
        head.process.kill()
        assert list(chunks)[-1].choices[0].finish_reason == "length"
        assert [entry.metrics()[name] for name in ("recoveries_total", "generated_tokens_total")] == [1, 2020]
