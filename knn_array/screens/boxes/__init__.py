"""Rows in spatial order, under three levels of boxes, on a GPU."""
