"""What `import headrace` offers. A name added here is kept for ever."""

from ..schemas.errors import Failure
from ..schemas.events import Accepted, Content, Done, Error, Event, Reasoning, ReasoningEnd, ToolCallDelta, Usage
from ..schemas.results import Message, Result, ToolCall
from ..schemas.status import CheckAnswer, Status
from .client import (
    Client,
    EventsExpired,
    Handle,
    HeadraceError,
    IdReused,
    InvalidRequest,
    NoCluster,
    NotParsed,
    NotPermitted,
    RequestFailed,
    SyncClient,
    SyncHandle,
)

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
    "Usage",
]
