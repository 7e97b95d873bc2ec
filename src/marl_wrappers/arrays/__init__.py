"""Arrays, nests of them, and the spaces that describe them. Nothing here knows environments."""
