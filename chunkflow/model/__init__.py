"""The tree of nodes that every source opens as, and the protocol of its arrays."""
