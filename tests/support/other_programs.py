"""Writes models into folders that are laid out as Ollama's and the hub client's are."""

import hashlib
import json


def ollama_model(root, path, gguf, **texts):
    """`path` is the manifest's, as in `registry.ollama.ai/library/name/latest`. `texts` are layers, by their kind."""
    layers = []
    (root / "blobs").mkdir(parents=True, exist_ok=True)
    for kind, value in {"model": gguf.read_bytes(), **texts}.items():
        if not isinstance(value, bytes):
            value = (value if isinstance(value, str) else json.dumps(value)).encode()
        digest = hashlib.sha256(value).hexdigest()
        if not (root / f"blobs/sha256-{digest}").exists():
            (root / f"blobs/sha256-{digest}").write_bytes(value)
        media_type = f"application/vnd.ollama.image.{kind}"
        layers.append({"mediaType": media_type, "digest": f"sha256:{digest}", "size": len(value)})
    manifest = root / "manifests" / path
    manifest.parent.mkdir(parents=True, exist_ok=True)
    manifest.write_text(json.dumps({"schemaVersion": 2, "layers": layers}))
    return manifest


def hub_client_model(cache, repo, revision, files, etag):
    root = cache / f"models--{repo.replace('/', '--')}"
    for folder in ("blobs", "refs", f"snapshots/{revision}"):
        (root / folder).mkdir(parents=True)
    (root / "refs/main").write_text(revision)
    for file in files:
        blob = root / "blobs" / etag(file.name).strip('"')
        blob.write_bytes(file.read_bytes())
        (root / "snapshots" / revision / file.name).symlink_to(blob)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
