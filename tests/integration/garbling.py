"""Makes requests of any type from their descriptors: plausible, but for a few fields."""

import math
from collections import defaultdict

from google.protobuf import message_factory
from google.protobuf.descriptor import FieldDescriptor as Field
from google.protobuf.message import DecodeError

ODD_TEXT = [
    *("", " ", "\0", "a\nb", "\x1b[2J", "\u202e", "é" * 200, "😀", "²", "1-²", "-", "a..b", "!"),
    *("in(", "in()", "!in(,)", "%s{0}", "../..", "'; --", "x" * 64, "x" * 257, "x" * 5000),
]
ODD_NUMBERS = [0, -0.0, -1, 1e-320, 1e-5, 1.5, 7e9, 2.0**46, 1e308, math.inf, -math.inf, math.nan]
ODD_INTEGERS = {
    Field.CPPTYPE_INT32: [-(2**31), -1, 2**31 - 1],
    Field.CPPTYPE_INT64: [-(2**63), -1, 2**63 - 1],
    Field.CPPTYPE_UINT32: [127, 128, 2**31, 2**32 - 1],
    Field.CPPTYPE_UINT64: [128, 2**32, 2**63, 2**64 - 1],
    Field.CPPTYPE_ENUM: [-1, 0, 99],
}
SELDOM = ("topology", "resources_withheld", "label_selector", "env", "statuses", "gpus")
# The field whose values each of these takes.
SAME_AS = {
    "name_or_id": "placement_group_id",
    "retired_node_id": "node_id",
    "page_token": "next_page_token",
    "after_revision": "revision",
}


class Garbler:
    def __init__(self, chance, addresses):
        """The daemon connects to a node's address, so no others are sent. Two are valid."""
        self._chance = chance
        self._addresses = addresses
        self._known = defaultdict(list)
        self._oddness = 0

    def learn(self, message):
        """Remember the ids and tokens in a response, to use in later requests."""
        for field, value in message.ListFields():
            if field.name == "agent_id" and message.DESCRIPTOR.name != "EnrollAgentResponse":
                continue
            if field.name.endswith(("_id", "page_token", "revision")) and not field.message_type:
                self._known[field.name] = [*self._known[field.name][-5:], value]
            elif field.message_type and not field.message_type.GetOptions().map_entry:
                for part in value[:3] if field.is_repeated else [value]:
                    self.learn(part)

    def payload(self, descriptor):
        request_type = message_factory.GetMessageClass(descriptor)
        self._oddness = self._chance.choice([0, 0, 0.02, 0.1, 0.5])
        payload = self._fill(request_type()).SerializeToString()
        if self._chance.random() < 0.85:
            return payload
        cut = self._chance.randrange(len(payload) + 1)
        damaged = payload[:cut] + self._chance.randbytes(1) + payload[cut + 1 :]
        try:
            address = getattr(request_type.FromString(damaged), "address", "")
        except DecodeError:
            return damaged
        return damaged if address in self._addresses else payload

    def _fill(self, message):
        for field in message.DESCRIPTOR.fields:
            slot, inner = getattr(message, field.name), field.message_type
            if self._odd() or (field.has_presence and not inner and self._chance.random() < 0.7):
                continue
            if field.name == "fallback_after" and not self._odd():
                continue
            count = self._chance.choice([0, 9, 65, 129] if self._odd() else [1, 1, 2])
            if field.name in SELDOM:
                count *= self._chance.random() < 0.2
            if inner and inner.GetOptions().map_entry:
                self._fill_map(slot, field, count)
            elif inner and field.is_repeated:
                for _ in range(min(count, 2)):
                    self._fill(slot.add())
                if count > 2 and slot[0].ByteSize() < 1000:
                    slot.extend([slot[0]] * (count - 2))
            elif inner:
                self._fill(slot)
            elif field.is_repeated:
                slot.extend(self._value(field) for _ in range(count))
            else:
                setattr(message, field.name, self._value(field))
        return message

    def _fill_map(self, slot, field, count):
        key, value = field.message_type.fields
        for index in range(count):
            name = self._chance.choice(["CPU", "GPU", "memory"]) if index < 2 else f"k{index}"
            name = self._value(key) if self._odd() or key.type != Field.TYPE_STRING else name
            if value.message_type:
                self._fill(slot[name])
            else:
                slot[name] = self._value(value)

    def _value(self, field):
        choose, kind, odd = self._chance.choice, field.cpp_type, self._odd()
        name = field.name.removesuffix("s")
        if field.name == "address":
            return choose(self._addresses if odd else self._addresses[:2])
        if name == "node_id" and field.containing_type.name == "NodeSpec" and not odd:
            return self._plain_text(name)
        if name == "process_id" and not odd:
            return ""
        if (known := self._known[SAME_AS.get(name, name)]) and not odd and choose(range(8)):
            return choose(known)
        if field.type == Field.TYPE_BYTES:
            return self._chance.randbytes(choose([1, 100]) if odd else 0)
        if kind == Field.CPPTYPE_STRING:
            return choose(ODD_TEXT) if odd else self._plain_text(name)
        if kind in (Field.CPPTYPE_DOUBLE, Field.CPPTYPE_FLOAT):
            return choose(ODD_NUMBERS if odd else [1, 2, 4])
        if kind == Field.CPPTYPE_BOOL:
            return choose([False, False, True])
        if odd:
            return choose(ODD_INTEGERS[kind])
        if kind == Field.CPPTYPE_ENUM:
            return choose(field.enum_type.values[1:]).number
        if name == "term":
            return 0
        return choose([0, 1, 1, 2])

    def _plain_text(self, name):
        if name in ("request_id", "name", "node_id", "label", "lease_id", "command", "agent_id"):
            return f"n{self._chance.randrange(2000)}"
        return self._chance.choice(["a", "b"]) if name == "value" else ""

    def _odd(self):
        return self._chance.random() < self._oddness
