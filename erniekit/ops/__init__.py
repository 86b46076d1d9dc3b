"""The operations that models compute with: a reference back end, and faster ones for devices."""
