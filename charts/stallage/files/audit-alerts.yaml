- name: stallage-audit
  rules:
  - alert: StallageAuditSilent
    expr: time() - max(stallage_audit_last_heard_timestamp_seconds) > 900
    labels: {severity: warning}
    annotations:
      summary: No audit event has arrived for 15 minutes. An upgrade may have discarded kube-apiserver's audit flags.
  - alert: StallageAuditRefused
    expr: sum by (reason) (increase(stallage_audit_refused_batches_total[10m])) > 0
    labels: {severity: warning}
    annotations:
      summary: Batches of audit events were turned away ({{ $labels.reason }}). kube-apiserver retries only for a while.
  - alert: StallageAuditMalformed
    expr: sum(increase(stallage_audit_events_total{outcome="malformed"}[10m])) > 0
    labels: {severity: warning}
    annotations:
      summary: Audit events arrived that could not be read, and were dropped.
  - alert: StallageAuditStoreFault
    expr: max by (reason) (stallage_audit_store_fault) > 0
    for: 2m
    labels: {severity: critical}
    annotations:
      summary: The audit store cannot be used ({{ $labels.reason }}), so events are being lost. `stallage doctor` names the fix.
