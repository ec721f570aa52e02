"""What NVIDIA's Xid and SXid codes mean. Pure functions over data files that load on first use."""

from gcm_otel.xid.catalog import Diagnosis, Impact, entries, lookup, mnemonic
from gcm_otel.xid.decode import depends_on_message, diagnose

__all__ = ["Diagnosis", "Impact", "depends_on_message", "diagnose", "entries", "lookup", "mnemonic"]
