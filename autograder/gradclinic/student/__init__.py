"""What a student calls: in a notebook, and from a terminal."""
