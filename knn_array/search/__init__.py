"""Plans searches, runs them in batches, and checks every screened answer."""
