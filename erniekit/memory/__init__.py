"""How much memory a run needs on each device, and which settings would make it fit."""
