"""The dashboard: a JSON API over one ledger, and the page in `static/` that shows it."""
