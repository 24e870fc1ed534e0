"""What an engine raises when the fault lies in the model or the machine, not in the code."""


class ModelError(Exception):
    """A model can't be read or run. The message is for the user."""


class DeviceError(Exception):
    """A device or a set of kernels can't be used. The message is for the user."""


class Declined(ModelError):
    """The native engine doesn't implement something that the model needs. Another engine may."""


class ReadError(ModelError):
    """A model's file could not be reached just now. Nothing is known to be wrong with it."""
