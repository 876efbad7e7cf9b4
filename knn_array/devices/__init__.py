"""Where arrays live, how they move, and which threads and streams work on them."""
