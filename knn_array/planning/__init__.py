"""Choose a route for a job. Nothing here changes a model, or builds or compiles anything."""
