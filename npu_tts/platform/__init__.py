"""Facts about Ascend chips and about this host. Needs no torch."""
