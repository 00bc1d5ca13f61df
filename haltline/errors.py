"""Every error that Haltline raises on purpose. Each message names the cause and the remedy."""


class HaltlineError(Exception):
    """Base class. The command line prints these without a traceback."""


class InputError(HaltlineError):
    """A file or option that the user gave cannot be used."""


class BundleError(HaltlineError):
    """A bundle is missing, damaged, too new, or made for another model."""


class CalibrationError(HaltlineError):
    """The data cannot support the calibration or audit that was asked for."""


class JudgeError(HaltlineError):
    """A judge cannot be reached or refuses every request."""


class UnsupportedEngineError(HaltlineError):
    """vLLM is set up in a way that Haltline cannot monitor."""


class SelfTestError(HaltlineError):
    """The monitor did not behave as it must on real requests at start-up."""


class AbortedError(HaltlineError):
    """The engine gave up on a request, so it has no verdict."""

    def __init__(self) -> None:
        super().__init__("The engine dropped this request before it was judged. Send it again.")
