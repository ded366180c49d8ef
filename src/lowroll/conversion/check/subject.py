"""A checkpoint opened for checking. Unlike loading, this takes whatever the files hold."""

import os
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from lowroll.checkpoint.decoding import decode
from lowroll.checkpoint.dialects import CONFIG_KEYS
from lowroll.checkpoint.geometry import Geometry
from lowroll.checkpoint.inventory import StoredWeight, take_inventory
from lowroll.checkpoint.json_section import JsonSection
from lowroll.checkpoint.reader import Checkpoint
from lowroll.compat.ignore_lists.matching import Config
from lowroll.formats import QuantizedTensor
from lowroll.planning import Entry, Plan, fetch, make_plan, meta_model, read_config
from lowroll.weights.extra_keys import Extras
from lowroll.weights.shards import split_into_shards

Values = Tensor | QuantizedTensor


class Matrix(NamedTuple):
    """One matrix [1, N, K] of a weight: that of one expert, and gate apart from up."""

    expert: int
    half: int
    values: Values


class Subject:
    """Its headers and configuration are read at once; unreadable ones raise.

    Attributes:
        model: the stock model, on the meta device.
        extras: tells the strays that may be there from those that may not.
        layout: that model's `bf16` plan.
        weights: all that the files hold, strays last.
    """

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.location = os.fspath(location)
        self.config = read_config(location, download=True)
        path = fetch(location, "config.json")
        assert path
        self.config_path = path
        self.checkpoint = Checkpoint(location)
        self.declaration, self.tensors = self.checkpoint.declaration, self.checkpoint.tensors
        self.dialect = self.declaration.dialect if self.declaration else None
        self.model = meta_model(self.config)
        self.extras = Extras(self.model)
        self.layout = make_plan(self.model)
        self.inventory = take_inventory(self.layout, self.tensors.headers, self.declaration)
        placed = (stored for each in self.inventory.placed.values() for stored in each)
        self.weights = [*placed, *self.inventory.strays]

    @cached_property
    def plan(self) -> Plan:
        """What is stored. An entry counts as quantized if any of it is."""
        by_name = {stored.name: stored for stored in self.weights}

        def as_stored(entry: Entry) -> Entry:
            # A tensor that loading splits is placed in only one of its entries.
            shared = [by_name[piece.name] for piece in entry.pieces[:1] if piece.name in by_name]
            weights = self.inventory.placed[entry.name] or shared
            rule = next((stored.rule for stored in weights if stored.quantized), None)
            return replace(entry, scheme=rule.scheme) if rule else entry

        entries = tuple(map(as_stored, self.layout.entries))
        formats = sorted({entry.scheme.name for entry in entries if entry.scheme})
        return replace(self.layout, format="+".join(formats) or "bf16", entries=entries)

    @cached_property
    def written(self) -> Config:
        """The declaration word for word, since each reader takes other words from it."""
        assert self.declaration
        document = JsonSection.read(self.declaration.path)
        holders = (document, document.section("text_config"))
        sections = (holder.section(key).values for holder in holders for key in CONFIG_KEYS)
        return next(filter(None, sections), document.values)

    def matrices(self, stored: StoredWeight, experts: range | None = None) -> Iterator[Matrix]:
        """A weight whose layout is sound, an expert at a time. Bad values raise."""
        stored = located(stored)
        if place := stored.place:
            experts = place.experts if experts is None else experts
        else:
            stack = Geometry.of(stored).stack if stored.quantized else ()
            experts = range(stack[0] if stack else 1)
        for expert in experts:
            one = range(expert, expert + 1)
            parts: list[Values]
            if stored.quantized:
                parts = [*decode(stored, self.tensors, one)]
            elif place:
                parts = [
                    part.values
                    for part in split_into_shards(place, self.tensors.read(stored.name), one)
                ]
            else:
                tensor = self.tensors.read(stored.name)
                parts = [tensor.flatten(0, -2)[None] if tensor.ndim > 1 else tensor.view(1, 1, -1)]
            for half, values in zip(place.halves if place else [0], parts, strict=True):
                yield Matrix(expert, half, values)


def located(stored: StoredWeight) -> StoredWeight:
    """The weight, without its place unless that says how it divides into matrices."""
    place = stored.place
    if place and (place.piece.rearranged or not place.entry.is_matrix):
        return replace(stored, place=None)
    return stored
