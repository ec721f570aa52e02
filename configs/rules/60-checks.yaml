# The results of the epilog and of `gcm-otel check`.

rules:
  # A failure with no action raises nothing: it is no fault of the hardware, or another rule's
  # business. As an event's alert, this ends with its repair or the boot, and needs no later pass.
  CheckFailed:
    event: gcm.check.result
    where: {gcm.result: fail, gcm.action: [reboot, reprovision, migrate, remove]}
    action: reboot
    companion: true
    incident: [check, reset, lost, memory, nvlink, suspect, rail]
    summary: A health check failed
    description: "The {failed_check} check failed: {message}"
    evidence:
      failed_check: gcm.check
      occasion: gcm.occasion
      findings: gcm.evidence
      reported_xid: gcm.xid
    cases:
      # Another rule's alert already asks for as much on this device.
      - {where: {gcm.covered: true}, disable: true}
      - {where: {gcm.action: reprovision}, action: reprovision}
      # Only a person may ask to remove a machine.
      - {where: {gcm.action: [migrate, remove]}, action: migrate}
