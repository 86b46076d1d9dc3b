"""The memory estimate, and the device checks of `erniekit doctor`."""
