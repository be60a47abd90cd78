"""Timing against the peers. `cases` says what to time, `runner` times it, `report` reads the record."""
