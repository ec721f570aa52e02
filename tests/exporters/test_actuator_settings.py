import pytest

from gcm_otel.errors import ConfigError
from tests.support.harness import build


@pytest.mark.parametrize("address", ["127.0.0.1:99999", "127.0.0.1:port", "127.0.0.1:0", "[::1"])
def test_an_endpoint_that_can_never_work_is_refused(address):
    with pytest.raises(ConfigError, match="endpoint: expected a URL"):
        build("exporter", "actuator", {"endpoint": f"http://{address}", "token": "x"})
