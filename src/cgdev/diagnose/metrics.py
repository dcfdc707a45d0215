"""`cgdev metrics`: owners, states, findings and denials, in Prometheus's text format."""

from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext

from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from cgdev.cgroups import filters
from cgdev.context import Context
from cgdev.diagnose import check
from cgdev.errors import printable
from cgdev.health import readings
from cgdev.jobs import denials, faults
from cgdev.model.devices import LEVELS, STATES
from cgdev.model.faults import VERDICTS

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

        causes = _gauge("check_findings", "The findings of check", "severity", "cause")
        for labels, count in Counter((f.severity, f.cause) for f in self._findings).items():
            causes.add_metric(labels, count)
        mode = _gauge("mode", "1 for the mode that new jobs begin in", "mode")
        for name in ("enforce", "audit"):
            mode.add_metric([name], name == self._context.config.mode)
        audited = _gauge("job_audited", "1 for each job that began in audit mode", *OWNER)
        for lease in (lease for lease in self._ledger.active if not lease.enforced):
            audited.add_metric(_text(lease.job, lease.user), 1)
        yield from (causes, mode, audited, *self._denial_metrics(), *self._health_metrics())

    def _denial_metrics(self) -> Iterator[Metric]:
        # A total that missed a job at the moment of its end would look like a reset of the counter.
        with self._context.lock() if self._ledger.leases else nullcontext():
            ledger = self._context.ledger()
            counts = [(lease, filters.denials(lease) or {}) for lease in ledger.leases.values()]
        text = "Opens that a job was denied, or in audit mode would have been"
        denied = CounterMetricFamily("cgdev_refused_opens", text, labels=(*OWNER, "path"))
        for lease, by_file in counts:
            for each in denials.named(self._context, by_file):
                denied.add_metric(_text(lease.job, lease.user, each.label), each.count)
        total = ledger.past_denials + sum(sum(by_file.values()) for _, by_file in counts)
        yield from (denied, CounterMetricFamily("cgdev_denials", f"{text}, since the boot", total))

    def _health_metrics(self) -> Iterator[Metric]:
        levels = _gauge("device_health", "1 for the card's level of health", "device", "level")
        text = "The card's faults since the boot"
        totals = CounterMetricFamily("cgdev_faults", text, labels=("device", "blame"))
        marks = check.marks_of(self._ledger)
        read = faults.with_log(self._context, readings.shown(self._inventory))
        for identity, card in readings.cards(self._inventory).items():
            if not card.is_for_jobs or not (card.working or card.has_worked):
                continue
            marked = marks.faults.get(identity)
            # A reset takes a card's files away, and one that failed leaves a level of its own.
            now: str = "unknown" if identity in marks.resets else read[identity].level
            now = now if not marked else marked.level if marked.level in LEVELS else "pre-isolated"
            for level in LEVELS:
                levels.add_metric([card.name, level], level == now)
            counts = self._ledger.fault_counts.get(identity, {})
            for blame in VERDICTS:
                totals.add_metric([card.name, blame], counts.get(blame, 0))
        yield from (levels, totals)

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
