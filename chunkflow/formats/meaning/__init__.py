"""What the arrays of a source are to each other, as far as a join or a shuffle must respect it."""
