"""Run by the Python of Meta's GCM, this prints the CPU seconds of one of its export cycles."""

import sys
import time
from typing import Any


def _export_cycle(cycles: int, pace: float, arguments: list[str]) -> float:
    """What one round of the monitor wrote, written again and flushed. It reads no GPU."""
    from gcm.exporters.otel import Otel
    from gcm.monitoring.cli import nvml_monitor
    from opentelemetry._logs import get_logger_provider

    writes = []

    class Recorder(Otel):
        def write(self, *given: Any, **named: Any) -> None:
            writes.append((self, given, named))

    monitor = nvml_monitor.CliObjectImpl(registry={"otel": Recorder})
    nvml_monitor.main([*arguments, "--once"], obj=monitor, standalone_mode=False)
    [reader] = writes[0][0].meter._measurement_consumer._sdk_config.metric_readers

    def cycle() -> None:
        for sink, given, named in writes:
            Otel.write(sink, *given, **named)
        reader.force_flush()
        get_logger_provider().force_flush()

    cycle()
    started = time.process_time()
    for _ in range(cycles):
        time.sleep(pace)
        cycle()
    return (time.process_time() - started) / cycles


if __name__ == "__main__":
    print(_export_cycle(int(sys.argv[1]), float(sys.argv[2]), sys.argv[3:]))
