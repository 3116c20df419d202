# promtool test rules alerts_test.yml
rule_files: [alerts.yml]
tests:
  - name: one gateway of two is down, then both
    interval: 1m
    input_series:
      - {series: 'up{job="oncegate",instance="a"}', values: 0x20}
      - {series: 'up{job="oncegate",instance="b"}', values: 1x9 0x10}
    alert_rule_test:
      - {alertname: OncegateDown, eval_time: 9m, exp_alerts: []}
      - alertname: OncegateDown
        eval_time: 13m
        exp_alerts:
          - exp_labels: {job: oncegate, severity: critical}
            exp_annotations:
              summary: No gateway answers Prometheus
              runbook: docs/runbook.md#oncegatedown

  - name: a failover passes, an outage doesn't
    interval: 1m
    input_series:
      - {series: 'oncegate_store_up{job="oncegate"}', values: 1 0 0 1 1 0x10}
    alert_rule_test:
      - {alertname: OncegateStoreDown, eval_time: 3m, exp_alerts: []}
      - alertname: OncegateStoreDown
        eval_time: 8m
        exp_alerts:
          - exp_labels: {job: oncegate, severity: critical}
            exp_annotations:
              summary: The store is down, and keyed requests get 503
              runbook: docs/runbook.md#oncegatestoredown

  - name: 1% refused, then half, however much passes through
    interval: 1m
    input_series:
      - {series: 'oncegate_requests_total{job="oncegate",route="pay",outcome="passed"}', values: 0+100000x30}
      - {series: 'oncegate_requests_total{job="oncegate",route="pay",outcome="executed"}', values: 0+100x30}
      - {series: 'oncegate_requests_total{job="oncegate",route="pay",outcome="store_unavailable"}', values: 0+1x14 100+100x15}
    alert_rule_test:
      - {alertname: OncegateRefusingRequests, eval_time: 14m, exp_alerts: []}
      - alertname: OncegateRefusingRequests
        eval_time: 25m
        exp_alerts:
          - exp_labels: {job: oncegate, severity: critical}
            exp_annotations:
              summary: The gateway itself fails over 5% of keyed requests
              runbook: docs/runbook.md#oncegaterefusingrequests

  - name: an old backlog with one more, then a surge
    interval: 1m
    input_series:
      - {series: 'oncegate_stuck_keys{job="oncegate"}', values: 50x10 51x10 90x10}
    alert_rule_test:
      - {alertname: OncegateUnknownKeysSurge, eval_time: 20m, exp_alerts: []}
      - alertname: OncegateUnknownKeysSurge
        eval_time: 26m
        exp_alerts:
          - exp_labels: {job: oncegate, severity: critical}
            exp_annotations:
              summary: Many requests have ended with nobody knowing whether they ran
              runbook: docs/runbook.md#oncegateunknownkeyssurge

  - name: an owner turns up, and later one doesn't
    interval: 1m
    input_series:
      - {series: 'oncegate_stuck_keys{job="oncegate"}', values: 0 1 0 0 1x10}
    alert_rule_test:
      - {alertname: OncegateUnknownKeys, eval_time: 3m, exp_alerts: []}
      - alertname: OncegateUnknownKeys
        eval_time: 7m
        exp_alerts:
          - exp_labels: {job: oncegate, severity: warning}
            exp_annotations:
              summary: A key waits for a person to say whether its request ran
              runbook: docs/runbook.md#oncegateunknownkeys

  - name: a blip, then a backlog
    interval: 1m
    input_series:
      - {series: 'oncegate_pending_writes{job="oncegate"}', values: 0 9 9 0 3x10}
    alert_rule_test:
      - {alertname: OncegatePendingWrites, eval_time: 5m, exp_alerts: []}
      - alertname: OncegatePendingWrites
        eval_time: 10m
        exp_alerts:
          - exp_labels: {job: oncegate, severity: warning}
            exp_annotations:
              summary: Responses are held only in a gateway's memory
              runbook: docs/runbook.md#oncegatependingwrites

  - name: clients' mistakes don't count
    interval: 1m
    input_series:
      - {series: 'oncegate_requests_total{job="oncegate",route="pay",outcome="executed"}', values: 0+100x40}
      - {series: 'oncegate_requests_total{job="oncegate",route="pay",outcome="key_reused"}', values: 0+100x40}
      - {series: 'oncegate_requests_total{job="oncegate",route="pay",outcome="upstream_unreachable"}', values: 0x19 50+50x20}
    alert_rule_test:
      - {alertname: OncegateUpstreamFailing, eval_time: 19m, exp_alerts: []}
      - alertname: OncegateUpstreamFailing
        eval_time: 35m
        exp_alerts:
          - exp_labels: {job: oncegate, severity: warning, route: pay}
            exp_annotations:
              summary: Over 5% of a route's requests get no answer from its upstream
              runbook: docs/runbook.md#oncegateupstreamfailing

  - name: quick, then slow
    interval: 1m
    input_series:
      - {series: 'oncegate_overhead_seconds_bucket{job="oncegate",le="0.25"}', values: 0+100x20 2000x30}
      - {series: 'oncegate_overhead_seconds_bucket{job="oncegate",le="1.0"}', values: 0+100x51}
      - {series: 'oncegate_overhead_seconds_bucket{job="oncegate",le="+Inf"}', values: 0+100x51}
    alert_rule_test:
      - {alertname: OncegateSlow, eval_time: 20m, exp_alerts: []}
      - alertname: OncegateSlow
        eval_time: 45m
        exp_alerts:
          - exp_labels: {job: oncegate, severity: warning}
            exp_annotations:
              summary: The gateway adds over 250 ms at the 99th percentile
              runbook: docs/runbook.md#oncegateslow

  - name: an instance restarts, and later stays down
    interval: 1m
    input_series:
      - {series: 'oncegate_peer_up{job="oncegate",peer="a:80"}', values: 1x40}
      - {series: 'oncegate_peer_up{job="oncegate",peer="b:80"}', values: 1 0 0 1x15 0x20}
    alert_rule_test:
      - {alertname: OncegateInstanceDown, eval_time: 15m, exp_alerts: []}
      - alertname: OncegateInstanceDown
        eval_time: 35m
        exp_alerts:
          - exp_labels: {job: oncegate, peer: "b:80", severity: warning}
            exp_annotations:
              summary: An instance of an upstream stays down, which clients may not notice
              runbook: docs/runbook.md#oncegateinstancedown

  - name: one death, then a loop
    interval: 1m
    input_series:
      - {series: 'oncegate_worker_restarts_total{job="oncegate"}', values: 0x5 1x30 2+1x10}
    alert_rule_test:
      - {alertname: OncegateWorkersDying, eval_time: 30m, exp_alerts: []}
      - alertname: OncegateWorkersDying
        eval_time: 45m
        exp_alerts:
          - exp_labels: {job: oncegate, severity: warning}
            exp_annotations:
              summary: Workers keep dying
              runbook: docs/runbook.md#oncegateworkersdying

  - name: a mistake is mended, and another is left
    interval: 1m
    input_series:
      - {series: 'oncegate_config_last_reload_successful{job="oncegate"}', values: 1 0 0 1 0x10}
    alert_rule_test:
      - {alertname: OncegateReloadFailed, eval_time: 5m, exp_alerts: []}
      - alertname: OncegateReloadFailed
        eval_time: 10m
        exp_alerts:
          - exp_labels: {job: oncegate, severity: warning}
            exp_annotations:
              summary: The config file has a mistake, and the next start would fail
              runbook: docs/runbook.md#oncegatereloadfailed

  - name: a crash whose keys are being settled wakes nobody, and a fence that keeps failing does
    interval: 1m
    input_series:
      - {series: 'oncegate_unknown_keys{job="oncegate"}', values: 0 200x40}
      - {series: 'oncegate_stuck_keys{job="oncegate"}', values: 0x41}
      - {series: 'oncegate_settle_errors_total{job="oncegate",by="fence"}', values: 0+10x41}
      - {series: 'oncegate_settled_total{job="oncegate",by="fence",action="release"}', values: 0+5x19 100x21}
    alert_rule_test:
      - {alertname: OncegateUnknownKeys, eval_time: 10m, exp_alerts: []}
      - {alertname: OncegateUnknownKeysSurge, eval_time: 10m, exp_alerts: []}
      - {alertname: OncegateSettlingFails, eval_time: 20m, exp_alerts: []}
      - alertname: OncegateSettlingFails
        eval_time: 40m
        exp_alerts:
          - exp_labels: {job: oncegate, by: fence, severity: warning}
            exp_annotations:
              summary: A fence or a look-up gives no usable answer
              runbook: docs/runbook.md#oncegatesettlingfails

  - name: a route is marked
    interval: 1m
    input_series:
      - {series: 'oncegate_unfenced_routes{job="oncegate"}', values: 0 0 1 1}
    alert_rule_test:
      - {alertname: OncegateUnfencedRoute, eval_time: 1m, exp_alerts: []}
      - alertname: OncegateUnfencedRoute
        eval_time: 2m
        exp_alerts:
          - exp_labels: {job: oncegate, severity: critical}
            exp_annotations:
              summary: A route's fence denies work that was done
              runbook: docs/runbook.md#oncegateunfencedroute

  - name: a store fills up, and then evicts
    interval: 1m
    input_series:
      - {series: 'oncegate_store_fullness{job="oncegate"}', values: 0.7x10 0.85x10}
      - {series: 'oncegate_store_losses_total{job="oncegate",how="evicted"}', values: 0x18 1x2}
    alert_rule_test:
      - {alertname: OncegateStoreNearlyFull, eval_time: 10m, exp_alerts: []}
      - {alertname: OncegateStoreLostKeys, eval_time: 18m, exp_alerts: []}
      - alertname: OncegateStoreNearlyFull
        eval_time: 18m
        exp_alerts:
          - exp_labels: {job: oncegate, severity: warning}
            exp_annotations:
              summary: The store is over 80% full
              runbook: docs/runbook.md#oncegatestorenearlyfull
      - alertname: OncegateStoreLostKeys
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: oncegate, how: evicted, severity: critical}
            exp_annotations:
              summary: The store has lost keys, whose retries will run again
              runbook: docs/runbook.md#oncegatestorelostkeys

  - name: a few 5xx, then half
    interval: 1m
    input_series:
      - {series: 'oncegate_responses_total{job="oncegate",route="pay",class="2xx"}', values: 0+100x40}
      - {series: 'oncegate_responses_total{job="oncegate",route="pay",class="5xx"}', values: 0+1x19 100+100x20}
    alert_rule_test:
      - {alertname: OncegateUpstreamErrors, eval_time: 19m, exp_alerts: []}
      - alertname: OncegateUpstreamErrors
        eval_time: 35m
        exp_alerts:
          - exp_labels: {job: oncegate, route: pay, severity: warning}
            exp_annotations:
              summary: The upstream answers over 5% of a route's requests with a 5xx
              runbook: docs/runbook.md#oncegateupstreamerrors

  - name: staging's gateways go away, while production's stay
    interval: 1m
    input_series:
      - {series: 'up{job="oncegate",namespace="staging",instance="a"}', values: 1x4 stale}
      - {series: 'up{job="oncegate",namespace="production",instance="b"}', values: 1x20}
    alert_rule_test:
      - {alertname: OncegateDown, eval_time: 4m, exp_alerts: []}
      - alertname: OncegateDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {job: oncegate, namespace: staging, severity: critical}
            exp_annotations:
              summary: No gateway answers Prometheus
              runbook: docs/runbook.md#oncegatedown

  - name: a replica restarts, is lost, and is replaced
    interval: 1m
    input_series:
      - {series: 'oncegate_store_replicas_missing{job="oncegate",namespace="production"}', values: 0 1 1 0 0 1x9 0x5}
      - {series: 'oncegate_store_replicas_missing{job="oncegate",namespace="staging"}', values: 0x20}
    alert_rule_test:
      - {alertname: OncegateStoreReplicaLost, eval_time: 4m, exp_alerts: []}
      - alertname: OncegateStoreReplicaLost
        eval_time: 12m
        exp_alerts:
          - exp_labels: {job: oncegate, namespace: production, severity: warning}
            exp_annotations:
              summary: Redis has lost a replica, so the next failure may stop all new keys
              runbook: docs/runbook.md#oncegatestorereplicalost
      - {alertname: OncegateStoreReplicaLost, eval_time: 17m, exp_alerts: []}

  - name: staging refuses most callers for a while, however busy production is, and a quiet route refuses a few
    interval: 1m
    input_series:
      - {series: 'oncegate_requests_total{job="oncegate",namespace="production",route="pay",outcome="executed"}', values: 0+9000x40}
      - {series: 'oncegate_requests_total{job="oncegate",namespace="production",route="rare",outcome="caller_changed"}', values: 0+1x40}
      - {series: 'oncegate_requests_total{job="oncegate",namespace="staging",route="pay",outcome="executed"}', values: 0+10x40}
      - {series: 'oncegate_requests_total{job="oncegate",namespace="staging",route="pay",outcome="caller_unverified"}', values: 0x9 0+90x15 1350x15}
    alert_rule_test:
      - {alertname: OncegateCallersRefused, eval_time: 9m, exp_alerts: []}
      - alertname: OncegateCallersRefused
        eval_time: 22m
        exp_alerts:
          - exp_labels: {job: oncegate, namespace: staging, route: pay, severity: critical}
            exp_annotations:
              summary: Most keyed requests on a route are refused, because their callers are not recognised
              runbook: docs/runbook.md#oncegatecallersrefused
      - {alertname: OncegateCallersRefused, eval_time: 35m, exp_alerts: []}
