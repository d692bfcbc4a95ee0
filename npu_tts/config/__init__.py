"""Which serving config goes with which model and chip. Needs no torch."""
