"""Operating an installation: moving and recovering ledgers, and checking the set-up."""
