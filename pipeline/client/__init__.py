"""The Python client. It needs the base install alone, and only the rights that one tenant may be given."""

from .client import Client
from .errors import (
    EventsExpired,
    HeadraceError,
    IdReused,
    InvalidRequest,
    NoCluster,
    NotParsed,
    NotPermitted,
    RequestFailed,
)
from .handle import Handle
from .sync import SyncClient, SyncHandle

__all__ = [
    "Client",
    "EventsExpired",
    "Handle",
    "HeadraceError",
    "IdReused",
    "InvalidRequest",
    "NoCluster",
    "NotParsed",
    "NotPermitted",
    "RequestFailed",
    "SyncClient",
    "SyncHandle",
]
