"""The exit code for each kind of failure. Scripts rely on these, so they never change."""

from gcs_common.model import errors


class TimedOut(errors.GcsError):
    """A wait reached its `--timeout`."""


_CODES: dict[type[errors.GcsError], int] = {
    errors.InvalidArgument: 2,  # As for a mistake in the command line itself.
    errors.NotFound: 3,
    errors.AlreadyExists: 4,
    errors.FailedPrecondition: 4,
    errors.Unavailable: 5,
    errors.Overloaded: 5,
    errors.Unauthenticated: 6,
    errors.PermissionDenied: 6,
    TimedOut: 124,  # As timeout(1) has it.
}


def exit_code(error: errors.GcsError) -> int:
    """The code with which an error ends the command."""
    return next((code for kind, code in _CODES.items() if isinstance(error, kind)), 1)
