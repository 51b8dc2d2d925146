"""Reports of where a run's time goes, and collectors of counters for them."""

from tensmith.profiling.collector import Device, MetricCollector
from tensmith.profiling.comparison import Comparison
from tensmith.profiling.papi import PapiCollector
from tensmith.profiling.perf import PerfCollector
from tensmith.profiling.records import Call
from tensmith.profiling.report import Report

__all__ = ["Call", "Comparison", "Device", "MetricCollector", "PapiCollector", "PerfCollector", "Report"]
