"""Recording, and reports on what was recorded. Reading a capture needs neither torch nor CANN."""
