"""The operations that models compute with: a reference set, and faster equals for some devices."""
