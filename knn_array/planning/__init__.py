"""Choose how to search: probe the data, list the options, and take the cheapest.

Planning reads no disk, and changes nothing but the Profile that it is given.
"""
