"""llama-server's own routes for completing code. Internal."""
