"""One module a dialect. Each translates to and from the entry's request and events."""
