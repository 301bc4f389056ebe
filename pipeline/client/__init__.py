"""The Python client. It needs only the base install, and only the broker rights that one tenant may be given.

These names are what `import headrace` offers, so a name added here must be kept for ever.
"""

from ...schemas.errors import Failure
from ...schemas.events import Accepted, Content, Done, Error, Event, Reasoning, ReasoningEnd, ToolCallDelta, Usage
from ...schemas.results import Message, Result, ToolCall
from ...schemas.status import CheckAnswer, Status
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
    UnknownRequest,
)
from .handle import Handle
from .sync import SyncClient, SyncHandle

__all__ = [
    "Accepted",
    "CheckAnswer",
    "Client",
    "Content",
    "Done",
    "Error",
    "Event",
    "EventsExpired",
    "Failure",
    "Handle",
    "HeadraceError",
    "IdReused",
    "InvalidRequest",
    "Message",
    "NoCluster",
    "NotParsed",
    "NotPermitted",
    "Reasoning",
    "ReasoningEnd",
    "RequestFailed",
    "Result",
    "Status",
    "SyncClient",
    "SyncHandle",
    "ToolCall",
    "ToolCallDelta",
    "UnknownRequest",
    "Usage",
]
