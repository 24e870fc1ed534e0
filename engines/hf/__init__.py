"""The transformers engine: it borrows that library's modules for a range of layers."""
