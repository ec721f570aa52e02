# InfiniBand rails.

rules:
  # A single reading can catch a link that is retraining.
  RailDown:
    metric: gcm.ib.down
    above: 0
    confirm: 2
    boot_grace: true
    action: migrate
    companion: true
    incident: [rail]
    summary: An InfiniBand rail is down
    description: InfiniBand rail {device} is down.

  # Reseating a cable or restarting a switch takes a link down once or twice.
  RailFlapping:
    metric: gcm.ib.link_downs
    measure: increase
    window: 30m
    above: 2
    boot_grace: true
    action: migrate
    companion: true
    incident: [rail]
    summary: An InfiniBand rail is flapping
    description: InfiniBand rail {device} went down {value} times in {window}.

  RailDegraded:
    metric: gcm.ib.degraded
    above: 0
    confirm: 2
    boot_grace: true
    companion: true
    incident: [rail]
    summary: An InfiniBand rail runs below its rate
    description: InfiniBand rail {device} is up, but slower than it should be.
