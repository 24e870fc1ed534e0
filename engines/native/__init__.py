"""The native engine: one decoder, with each family's differences held as data."""
