"""The agent's runtime: scheduling, isolation, queues and stored state, written once."""
