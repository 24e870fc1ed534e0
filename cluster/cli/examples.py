"""The examples at the end of `--help`."""

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"

# By command. Each is what it does, and what follows `ringlet`.
EXAMPLES = {
    "ringlet": [
        ("Talk to a model", "run smollm2:1.7b"),
        ("See a model split, on this machine alone", "demo"),
        ("Start a cluster; this prints the line for the other machines", f"serve --model {MODEL}:q4"),
        ("Talk to it", "chat"),
    ],
    "run": [
        ("A conversation", "run smollm2:1.7b"),
        ("One answer", 'run smollm2:1.7b "Why is the sky blue?"'),
        ("A GGUF on the hub", "run hf.co/unsloth/Qwen3.5-4B-GGUF:Q4_K_M"),
    ],
    "pull": [("Download at 4 bits", "pull smollm2:1.7b:q4")],
    "search": [("Recommended and local models", "search"), ("The hub's too", "search qwen coder")],
    "serve": [
        ("On the first machine", f"serve --model {MODEL}:q4"),
        ("On each of the others", "serve --key KEY"),
        (
            "Where multicast is blocked, and with half of the memory",
            "serve --key KEY --peer HOST:7465 --memory 50%",
        ),
        ("For this machine alone", "serve --host 127.0.0.1 --model ./model.gguf"),
        ("In the background, until `ringlet stop`", "serve --detach --idle-unload 30m"),
    ],
    "drain": [("Before the laptop leaves", "drain"), ("When it is back", "resume")],
    "chat": [
        ("A conversation", "chat"),
        ("One answer", 'chat "Why is the sky blue?"'),
        ("About a file", 'chat "Summarize this." < notes.txt'),
        ("About an image", 'chat --image photo.jpg "What is this?"'),
    ],
    "status": [
        ("Watch the ring", "status --watch"),
        ("Ask another machine", "status --url http://HOST:7464 --api-key TOKEN"),
    ],
    "load": [
        ("See what would fit", f"load {MODEL} --dry-run"),
        ("Load at 4 bits, with a shorter context", f"load {MODEL}:q4 --context 4096"),
    ],
    "key": [("For another node", "key"), ("For a client or a browser on another machine", "key --api")],
    "bench": [("With sixteen streams at once", "bench --streams 16")],
}


def epilog(command: str) -> str | None:
    """Returns a command's examples, in rich's markup."""
    parts = [f"[dim]{purpose}:[/]\n  ringlet {rest}" for purpose, rest in EXAMPLES.get(command, ())]
    return "\n\n".join(["[bold]Examples[/]", *parts]) if parts else None
