"""Reads the multipart body of a file upload piece by piece, so that the file is never whole in memory."""

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from .errors import HttpError, bad_request
from .objects import MAX_FILE_BYTES

_MAX_OTHER_BYTES = 64 * 1024
_MAX_FILENAME_CHARS = 512
_NOT_A_FORM = "The body must be multipart/form-data, with the parts `file` and `purpose`."


class Upload:
    """The constructor and the methods raise `HttpError`."""

    def __init__(self, content_type: str) -> None:
        self.filename: str | None = None
        self.size = 0
        self.data = bytearray()
        """The file's bytes that the caller has not taken yet."""
        self._fields: dict[str, bytearray] = {}
        self._header, self._value, self._disposition = b"", b"", b""
        self._target = bytearray()
        self._fed, self._is_whole = 0, False
        try:
            kind, options = parse_options_header(content_type)
            if kind != b"multipart/form-data" or not options.get(b"boundary"):
                raise bad_request(_NOT_A_FORM)
            self._parser = MultipartParser(
                options[b"boundary"],
                {
                    "on_header_field": self._on_header_field,
                    "on_header_value": self._on_header_value,
                    "on_header_end": self._on_header_end,
                    "on_headers_finished": self._on_headers_finished,
                    "on_part_data": self._on_part_data,
                    "on_end": self._on_end,
                },
            )
        except ValueError:
            raise bad_request(_NOT_A_FORM) from None

    def feed(self, piece: bytes) -> None:
        self._fed += len(piece)
        try:
            self._parser.write(piece)
        except (FormParserError, ValueError):
            raise bad_request(_NOT_A_FORM) from None
        if self.size > MAX_FILE_BYTES:
            raise file_too_large()
        if self._fed - self.size > _MAX_OTHER_BYTES:
            raise bad_request(f"The parts beside `file` are over {_MAX_OTHER_BYTES} bytes.")

    def finish(self) -> dict[str, str]:
        """The form's other fields."""
        if not self._is_whole:
            raise bad_request("The body ends before its last boundary.")
        if self.filename is None:
            raise bad_request("`file` is required.", "file")
        return {name: value.decode(errors="replace") for name, value in self._fields.items()}

    def _on_header_field(self, data: bytes, start: int, end: int) -> None:
        self._header += data[start:end]

    def _on_header_value(self, data: bytes, start: int, end: int) -> None:
        self._value += data[start:end]

    def _on_header_end(self) -> None:
        if self._header.lower() == b"content-disposition":
            self._disposition = self._value
        self._header = self._value = b""

    def _on_headers_finished(self) -> None:
        options, self._disposition = parse_options_header(self._disposition)[1], b""
        name = options.get(b"name", b"").decode(errors="replace")
        if name != "file":
            self._target = self._fields[name] = bytearray()
        elif self.filename is None:
            self.filename = options.get(b"filename", b"upload").decode(errors="replace")[:_MAX_FILENAME_CHARS]
            self._target = self.data
        else:
            raise bad_request("Upload one `file` in each call.", "file")

    def _on_part_data(self, data: bytes, start: int, end: int) -> None:
        self._target += data[start:end]
        self.size += end - start if self._target is self.data else 0

    def _on_end(self) -> None:
        self._is_whole = True


def file_too_large() -> HttpError:
    return HttpError(413, "too_large", f"A file can have {MAX_FILE_BYTES >> 20} MB at most.", "file")


def check_declared_size(content_length: int) -> None:
    if content_length > MAX_FILE_BYTES + _MAX_OTHER_BYTES:
        raise file_too_large()
