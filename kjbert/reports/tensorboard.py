"""Writes TensorBoard's event files, without TensorFlow.

An event file is a TFRecord of `Event` protocol buffers.
"""

import functools
import os
import posixpath
import struct
import time
from collections.abc import Mapping
from typing import Any

import google_crc32c

from kjbert.storage.folder import Folder

_FILE_PREFIX = "events.out.tfevents."
# What scalars need of TensorFlow's event.proto and summary.proto.
_SCHEMA = """
name: "event.proto"
message_type { name: "Event"
  field { number: 1 name: "wall_time" type: TYPE_DOUBLE }
  field { number: 2 name: "step" type: TYPE_INT64 }
  field { number: 3 name: "file_version" type: TYPE_STRING }
  field { number: 5 name: "summary" type_name: "Summary" } }
message_type { name: "Summary"
  field { number: 1 name: "value" type_name: "Value" label: LABEL_REPEATED } }
message_type { name: "Value"
  field { number: 1 name: "tag" type: TYPE_STRING }
  field { number: 2 name: "simple_value" type: TYPE_FLOAT } }
"""


class EventWriter:
    """Writes one TensorBoard run into the subfolder `name`, in place of any earlier one."""

    def __init__(self, folder: Folder, name: str) -> None:
        earlier = [file for file in folder.list(name) if file.startswith(_FILE_PREFIX)]
        # A running TensorBoard moves on only to a file whose name sorts later.
        stamps = [file.removeprefix(_FILE_PREFIX).partition(".")[0] for file in earlier]
        stamp = max([int(time.time()), *(int(s) + 1 for s in stamps if s.isdecimal())])
        for file in earlier:
            folder.remove(posixpath.join(name, file))
        file = posixpath.join(name, f"{_FILE_PREFIX}{stamp}.kjbert.{os.getpid()}")
        self._log = folder.open_log(file, _record(file_version="brain.Event:2"))

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        """Add a point to each named curve."""
        points = [{"tag": tag, "simple_value": float(value)} for tag, value in values.items()]
        self._log.append(_record(step=int(step), summary={"value": points}))

    def close(self) -> None:
        """Write the remaining events, and close the file."""
        self._log.close()


@functools.cache
def _event_class() -> Any:
    from google.protobuf import descriptor_pb2, message_factory, text_format

    schema = text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto())
    return message_factory.GetMessages([schema])["Event"]


def _record(**fields: object) -> bytes:
    data = _event_class()(wall_time=time.time(), **fields).SerializeToString()
    length = struct.pack("<Q", len(data))
    return length + _masked_crc(length) + data + _masked_crc(data)


def _masked_crc(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
