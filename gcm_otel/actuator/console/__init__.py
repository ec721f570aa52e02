"""The web console: pages that the actuator renders, and forms that call the API's own handlers."""
