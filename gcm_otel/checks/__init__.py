"""Active checks: the prolog and epilog, and what `gcm-otel check` runs."""
