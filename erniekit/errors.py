"""The exception tree. The command line prints these without a traceback."""


class ErnieKitError(Exception):
    """A failure that the message explains in full."""

    exit_code = 1


class DataError(ErnieKitError, ValueError):
    """Faulty data. Raised from `parse`, it marks one record; the reader adds file and line."""


class ConfigError(ErnieKitError, ValueError):
    """A wrong setting."""

    exit_code = 2


class DeviceError(ConfigError):
    """A device that this Paddle build or this machine lacks."""


class NotFinite(ErnieKitError):
    """The model produced NaN or infinity, so there is no answer or score."""

    def __str__(self) -> str:
        return (
            "The model's output is not finite (NaN or infinity), so it gives no answer. Its "
            "weights are damaged or have diverged, or compute_type is too coarse for it. Use "
            "another copy or checkpoint, or compute_type=fp32."
        )


class Interrupted(ErnieKitError):
    """A run stopped by a signal. The exit code is 128 plus the signal's number, as in a shell."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message, signal_number)
        self.exit_code = 128 + signal_number

    def __str__(self) -> str:
        return str(self.args[0])
