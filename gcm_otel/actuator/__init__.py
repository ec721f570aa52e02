"""The actuator: takes repair requests, and alone may change a node."""
