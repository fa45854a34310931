rule_files: [../../deploy/alerts.yml]
tests:
  - name: a healthy namespace
    interval: 1m
    input_series:
      - { series: fiamme_up, values: 1x30 }
      - { series: fiamme_problems, values: 0x30 }
      - { series: fiamme_open_incidents, values: 0x30 }
      - { series: fiamme_schedule_overdue, values: 0x30 }
      - { series: fiamme_backlog_age_seconds, values: 800x30 }
      - { series: messaging_client_consumed_messages_total, values: 0+100x30 }
      - { series: 'messaging_client_consumed_messages_total{error_type="E"}', values: 0+10x30 }
    promql_expr_test:
      - { expr: ALERTS, eval_time: 30m, exp_samples: [] }

  - name: everything is wrong
    interval: 1m
    input_series:
      - { series: fiamme_up, values: 0x30 }
      - { series: fiamme_problems, values: 1x30 }
      - { series: fiamme_open_incidents, values: 2x30 }
      - { series: fiamme_schedule_overdue, values: 1x30 }
      - { series: fiamme_backlog_age_seconds, values: 0+60x30 }
      - { series: messaging_client_consumed_messages_total, values: 0+10x30 }
      - { series: 'messaging_client_consumed_messages_total{error_type="E"}', values: 0+10x30 }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - { labels: '{alertname="FiammeUnreachable"}', value: 1 }
          - { labels: '{alertname="FiammeProblem"}', value: 1 }
          - { labels: '{alertname="FiammeIncidentOpen"}', value: 1 }
          - { labels: '{alertname="FiammeScheduleOverdue"}', value: 1 }
          - { labels: '{alertname="FiammeBacklogOld"}', value: 1 }
          - { labels: '{alertname="FiammeAttemptsFailing"}', value: 1 }

  - name: nothing is scraped
    interval: 1m
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 6m
        exp_samples: [{ labels: '{alertname="FiammeStatusMissing"}', value: 1 }]
