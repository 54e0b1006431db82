"""The module that pickles name for a handle's target, so that they load in any version."""

import sys

from gcs_common.transport import trust
from gcs_common.transport.target import Target
from gcs_common.transport.trust import Address, Token

__all__ = ["Address", "Target", "Token"]

Address.__module__ = Target.__module__ = Token.__module__ = __name__
sys.modules["gcs_protos.trust"] = trust  # where the pickles of version 0.1.0 look for two of them
