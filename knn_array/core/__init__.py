"""The definition of every answer, written against the Array API standard."""
