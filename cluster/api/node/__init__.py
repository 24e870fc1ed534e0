"""The node's own routes: status, models, adapters, metrics and the dashboard. Internal."""
