# Alert rules for Prometheus. The last needs `fiamme run --http`, and the others `fiamme status --http`.
groups:
  - name: fiamme
    rules:
      - alert: FiammeStatusMissing
        expr: absent(fiamme_up)
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: No `fiamme status --http` is scraped, so most of these alerts cannot fire.

      - alert: FiammeUnreachable
        expr: fiamme_up == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: The broker or the ledger cannot be read. Run `fiamme doctor`.

      - alert: FiammeProblem
        expr: fiamme_problems > 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "`fiamme status --check --strict` fails, and says why."

      - alert: FiammeIncidentOpen
        expr: fiamme_open_incidents > 0
        labels: { severity: warning }
        annotations:
          summary: Messages are held until someone decides. See `fiamme incidents`.

      - alert: FiammeScheduleOverdue
        expr: fiamme_schedule_overdue > 0
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.fiamme_schedule }} of {{ $labels.messaging_consumer_group_name }} was not done in time."

      - alert: FiammeBacklogOld
        expr: fiamme_backlog_age_seconds > 900 unless on (messaging_consumer_group_name) fiamme_paused == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: A message has waited over 15 minutes for {{ $labels.messaging_consumer_group_name }}.

      - alert: FiammeAttemptsFailing
        expr: |
          sum by (messaging_consumer_group_name) (rate(messaging_client_consumed_messages_total{error_type!=""}[10m]))
            / sum by (messaging_consumer_group_name) (rate(messaging_client_consumed_messages_total[10m])) > 0.25
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Over a quarter of the attempts of {{ $labels.messaging_consumer_group_name }} fail.
