"""One source's series with their tags, worked out once for each change of jobs or of shape."""

import math
from collections.abc import Callable, Collection, Mapping
from operator import itemgetter
from typing import Any

from gcm_otel import conventions as hw
from gcm_otel.gpu import metrics
from gcm_otel.signals import Batch, Series

from .ledger import Ledger
from .model import Slot, tags
from .summary import Sample, Usage

_SAMPLED = {
    (metrics.UTILIZATION.name, "general"): "utilization",
    (hw.HW_POWER.name,): "power",
    (hw.HW_TEMPERATURE.name, "gpu"): "temperature",
    (hw.HW_ENERGY.name,): "energy",
    (metrics.THROTTLE_TIME.name, "power"): "power_throttle",
    (metrics.THROTTLE_TIME.name, "thermal"): "thermal_throttle",
}


def is_ours(attributes: Mapping[str, Any], node: str) -> bool:
    """False for a signal about another node, or one that names its job already."""
    named = hw.JOB_ID in attributes or hw.K8S_POD in attributes
    return not named and attributes.get(hw.NODE, node) == node


def slot_of(attributes: Mapping[str, Any]) -> Slot:
    instance = attributes.get(hw.GPU_INSTANCE)
    return Slot(str(attributes[hw.PCI]), instance if isinstance(instance, int) else None)


class Layout:
    def __init__(self, ledger: Ledger, node: str, node_metrics: Collection[str]) -> None:
        self._ledger, self._node, self._node_metrics = ledger, node, node_metrics
        self.outdated = True
        self._plain: list[Series] = []
        self._tagged: list[Series] = []
        self._meters: list[tuple[Callable[[list[float]], Any], list[Usage]]] = []

    def apply(self, batch: Batch) -> None:
        if self.outdated or batch.series != self._plain:
            self._build(batch.series)
        batch.series[:] = self._tagged
        values = [*batch.values, math.nan]
        for pick, usages in self._meters:
            sample = Sample._make(pick(values))
            for usage in usages:
                usage.add(sample)

    def _build(self, layout: list[Series]) -> None:
        before = dict(zip(self._plain, self._tagged, strict=True))
        slot_tags: dict[Slot | None, dict[str, str]] = {}
        positions: dict[str, dict[str, int]] = {}
        tagged = layout.copy()
        for at, series in enumerate(layout):
            attributes, metric = series.attributes, series.metric
            if not is_ours(attributes, self._node):
                continue
            slot = None
            if attributes.get(hw.HW_TYPE) == "gpu" and hw.PCI in attributes:
                slot = slot_of(attributes)
                labels = (str(attributes.get(name)) for name in metric.labels)
                field = _SAMPLED.get((metric.name, *labels))
                if field and slot.instance is None:
                    positions.setdefault(slot.pci, {})[field] = at
            elif metric.name not in self._node_metrics:
                continue
            if slot not in slot_tags:
                slot_tags[slot] = tags([record.job for record in self._ledger.holders(slot)])
            if slot_tags[slot]:
                wanted, old = {**attributes, **slot_tags[slot]}, before.get(series)
                tagged[at] = old if old and old.attributes == wanted else Series(metric, wanted)
        self._plain, self._tagged, self._meters = layout.copy(), tagged, []
        for pci, fields in positions.items():
            if holders := self._ledger.holders(Slot(pci)):
                pick = itemgetter(*(fields.get(name, -1) for name in Sample._fields))
                self._meters.append((pick, [record.usage[pci] for record in holders]))
                for record in holders:
                    record.shared |= len(holders) > 1 or Slot(pci) not in record.slots()
        self.outdated = False
