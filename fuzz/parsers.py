"""Runs one target under atheris: `python -m fuzz.parsers TARGET [libFuzzer options]`."""

import logging
import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["gcm_otel", "prometheus_client"]):
    from .targets import TARGETS


def main() -> None:
    program, *arguments = sys.argv
    if not arguments or arguments[0] not in TARGETS:
        sys.exit(f"usage: python -m fuzz.parsers {'|'.join(TARGETS)} [libFuzzer options]")
    name, *options = arguments
    target = TARGETS[name]
    folder = Path("build/fuzz", name)
    corpus = folder / "corpus"
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(target.seeds):
        (corpus / f"seed-{number}").write_bytes(seed)

    def test_one(data: bytes) -> None:
        target.run(data)

    logging.disable(logging.WARNING)
    # Of two equal options, the later wins.
    defaults = ["-max_total_time=30", "-timeout=10", f"-artifact_prefix={folder}/"]
    atheris.Setup([program, *defaults, *options, str(corpus)], test_one)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
