def why_not(place):
    return "x"


def is_trusted(place):
    return False
