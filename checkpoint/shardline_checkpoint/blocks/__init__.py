"""The kinds of block that a layer is made of: a spec for each, and a rank's share of it."""
