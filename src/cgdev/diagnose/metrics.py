"""`cgdev metrics`: owners, states, findings and denials, in Prometheus's text format."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from cgdev.cgroups import filters
from cgdev.context import Context
from cgdev.diagnose import check
from cgdev.errors import printable
from cgdev.jobs import denials
from cgdev.model.devices import STATES

IDENTITY = ("device", "pci", "uuid")
FACTS = ("kind", "vendor", "model", "minor", "vendor_index")
# Prometheus keeps the label "job" for itself.
OWNER = ("job_id", "user")
CAUSES = {
    "drifted_jobs": ("Jobs whose filter is missing, changed or outdated", "filter-"),
    "escaped_jobs": ("Jobs with a process outside their cgroup", "process-outside"),
    "stray_devices": ("Devices held from outside a lease", "stray-holder"),
}


def render(context: Context, inspect: check.Inspect) -> str:
    registry = CollectorRegistry()
    registry.register(_Node(context, inspect))
    return generate_latest(registry).decode()


class _Node(Collector):
    def __init__(self, context: Context, inspect: check.Inspect) -> None:
        self._context = context
        self._findings, self._inventory, self._ledger = check.examine(context, inspect)

    def collect(self) -> Iterator[Metric]:
        yield from self._device_metrics()
        yield GaugeMetricFamily("cgdev_jobs", "Jobs with a lease", len(self._ledger.leases))
        for severity in ("fault", "warning"):
            count = sum(finding.severity == severity for finding in self._findings)
            yield GaugeMetricFamily(f"cgdev_check_{severity}s", f"Each {severity} of check", count)
        for name, (text, cause) in CAUSES.items():
            subjects = {f.device or f.job for f in self._findings if f.cause.startswith(cause)}
            yield GaugeMetricFamily(f"cgdev_{name}", text, len(subjects))

        text = "Opens that a job was denied, or in audit mode would have been"
        denied = CounterMetricFamily("cgdev_refused_opens", text, labels=(*OWNER, "path"))
        for lease in self._ledger.leases.values():
            for each in denials.named(self._context, filters.denials(lease) or {}):
                denied.add_metric(_text(lease.job, lease.user, each.label), each.count)
        yield denied

    def _device_metrics(self) -> Iterator[Metric]:
        info = _gauge("device_info", "Each device's numberings", *IDENTITY, *FACTS)
        states = _gauge("device_state", "1 for the state that the device is in", "device", "state")
        owners = _gauge("device_job", "1 for each job that has the device", *IDENTITY, *OWNER)
        for device in self._ledger.annotate(self._inventory.devices):
            identity = device.name, device.pci, device.uuid
            minor = device.nodes[0].minor if device.nodes else None
            facts = device.kind, device.vendor, device.model, minor, device.vendor_index
            info.add_metric(_text(*identity, *facts), 1)
            for state in STATES:
                states.add_metric([device.name, state], state == device.state)
            for job, user in zip(device.jobs, device.users):
                owners.add_metric(_text(*identity, job, user), 1)
        yield from (info, states, owners)


def _gauge(name: str, text: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"cgdev_{name}", text, labels=labels)


def _text(*values: object) -> list[str]:
    return ["" if value is None else printable(str(value)) for value in values]
