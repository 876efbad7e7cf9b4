"""Search fitted rows. Everything that searches has `search(queries, params) -> Neighbors`.

Segment       rows on one device, their numbers, and their cached screens
Segments      searches several segments, and merges their neighbours
Precomputed   selects from distances that the user has measured
Shards        searches one Segments for each chunk of a Dask array
"""
