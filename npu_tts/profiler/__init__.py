"""Records profiles, and reports on them. Reading a capture needs neither torch nor CANN."""
