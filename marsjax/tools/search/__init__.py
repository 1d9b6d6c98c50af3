"""Search: a local index, remote search services, and the pages that they name."""
